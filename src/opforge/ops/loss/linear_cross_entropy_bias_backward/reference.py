from ..cross_entropy_plain import gradients

linear_cross_entropy_bias_backward = gradients
