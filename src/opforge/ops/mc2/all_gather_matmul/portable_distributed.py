from .. import overlap

STRIDED = True
launch = overlap.all_gather
