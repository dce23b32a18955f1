from a_package_that_nobody_has import weigh

__all__ = ["weigh"]
