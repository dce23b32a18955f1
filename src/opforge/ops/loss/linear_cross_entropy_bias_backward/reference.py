from ..plain import gradients

linear_cross_entropy_bias_backward = gradients
