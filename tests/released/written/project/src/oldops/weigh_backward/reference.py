def weigh_backward(dy, slope):
    return dy * slope
