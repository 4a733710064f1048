"""This module chooses the columns that a dataset reads, and is the only one that names them.

The other modules know a column by its role in a batch: `moments`, `first_frame`, `controls/NAME`,
`mask`, `features/NAME`, `text/NAME` or `text_pooled/NAME`. A dataset of a view has a store that
shows the view under those names.
"""

from collections.abc import Collection
from typing import NamedTuple

from latent_assets import quantization
from latent_assets.conventions import split_view
from latent_assets.errors import suggest
from latent_assets.store import Column, Store

MOMENTS = "moments"
FIRST_FRAME = "first_frame"
LOSS_MASK = "mask"


class ChosenColumn(NamedTuple):
    stored: Column
    mirror: str
    """A flipped item is read from the column of this name, which may be the same."""
    dtype: str
    """The rows are converted to this type, if the store has another."""
    token_mask: str | None = None
    """The column of this name marks a text's real tokens, if the store has recorded them."""

    @property
    def has_own_crop(self) -> bool:
        """Tell whether the column holds controls that are not cropped or flipped as the target."""
        return self.stored.conventions.get("fit") == "own"

    @property
    def sees_controls(self) -> bool:
        return self.stored.conventions.get("sees_controls", False)


class Columns(NamedTuple):
    vae: Column | None
    """This column describes the VAE's output, if there is any, even if it is not read."""
    by_role: dict[str, ChosenColumn]
    flips: bool
    """This flag is true if half of the items are mirrored."""

    @property
    def is_audio(self) -> bool:
        return self.vae is not None and self.vae.sequence_axis is not None

    def statistics_names(self, store: Store) -> dict[str, str]:
        """Return the name of the store's statistics for `latents` and each role that has any."""
        columns = {role: chosen.stored for role, chosen in self.by_role.items() if role != MOMENTS}
        if self.vae:
            columns = {"latents": self.vae} | columns
        names = {role: column.statistics for role, column in columns.items()}
        return {role: name for role, name in names.items() if name in store.snapshot.statistics}

    def names(self, kind: str) -> list[str]:
        """Return the NAME of each role `kind/NAME`."""
        prefix = f"{kind}/"
        return [role.removeprefix(prefix) for role in self.by_role if role.startswith(prefix)]


def choose_columns(store: Store, wanted: Collection[str] | None, flip: bool) -> Columns:
    """Return the columns for a dataset's options `columns` and `flip`."""
    known = [role for role in (MOMENTS, FIRST_FRAME, LOSS_MASK) if role in store.columns]
    known += [f"controls/{name}" for name in store.control_names]
    known += [f"features/{name}" for name in store.feature_names]
    known += [f"text/{name}" for name in store.text_names]
    if isinstance(wanted, str):
        wanted = [wanted]
    roles = known if wanted is None else list(wanted)
    for role in roles:
        view, name = split_view(str(role))
        if view in store.views:
            raise ValueError(
                f"a column is {role!r}, but a dataset reads one view. Pass view={view!r}, and call "
                f"the column {name!r}."
            )
        require_one_of("a column", role, known)
    pooled = [f"text_pooled/{name}" for name in store.text_names if f"text/{name}" in roles]
    roles += [role for role in pooled if role in store.columns]

    by_role = {role: _choose_column(store, role) for role in roles}
    has_mirrors = any(name.startswith(("moments_flip", "features_flip/")) for name in store.columns)
    return Columns(
        store.moments_column if store.has_moments else None, by_role, flip and has_mirrors
    )


def _choose_column(store: Store, role: str) -> ChosenColumn:
    stored = store.column(role)
    kind, slash, name = role.partition("/")
    dtype = "float16" if stored.dtype == quantization.DTYPE else stored.dtype
    column = ChosenColumn(stored, stored.name, dtype)
    if kind == "text" and f"text_mask/{name}" in store.columns:
        return column._replace(token_mask=f"text_mask/{name}")
    # A loss mask has no mirrored column, because the reader can mirror its pixels exactly.
    if stored.is_of_captions or role == LOSS_MASK or column.has_own_crop:
        return column
    return column._replace(mirror=f"{kind}_flip{slash}{name}")


def require_one_of(what: str, value: object, known: Collection[str]) -> None:
    if value not in known:
        raise ValueError(f"{what} is {value!r}. {suggest(str(value), known)}")
