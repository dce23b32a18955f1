def window_sum(x, width):
    return x.unfold(0, width, 1).sum(1)
