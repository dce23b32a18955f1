from .. import overlap

STRIDED = True
launch = overlap.reduce_scatter
