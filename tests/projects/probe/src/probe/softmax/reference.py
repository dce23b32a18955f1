def softmax(x):
    total = x.exp().sum(-1, keepdim=True)
    return x.exp() / total, total
