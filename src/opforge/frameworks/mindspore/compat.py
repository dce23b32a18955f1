from operator import attrgetter

from mindspore.graph.api import _pynative_executor

run = _pynative_executor._executor.run_op_async
requires_grad = _pynative_executor._executor.requires_grad
shape_and_dtype = attrgetter("_shape", "_dtype")
