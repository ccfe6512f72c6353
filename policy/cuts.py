"""Parts of tensors."""

Shape = tuple[int, ...]
Cut = tuple[slice, ...]
"""One slice for each axis, with its start and stop given."""


def whole(shape: Shape) -> Cut:
    return tuple(slice(0, size) for size in shape)


def shape_of(cut: Cut) -> Shape:
    return tuple(part.stop - part.start for part in cut)
