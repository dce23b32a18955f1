def step(weight, change, count):
    weight.sub_(change / count)
