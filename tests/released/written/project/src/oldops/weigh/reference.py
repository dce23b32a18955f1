def weigh(x, gain):
    return gain * x * x + 1, 2 * gain * x
