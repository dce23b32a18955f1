def take(x, index, shape):
    return x[index].reshape(shape)
