"""Each forward in such a pickle carries one of these. Nothing reads it any more."""


class Family:
    pass
