"""Where a run's data comes from, and how a source is read."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from memcap_ray.data.pixels import PixelRule
from memcap_ray.data.scenes import ScenesConfig


def _names(value: object) -> object:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class ImportOptions(PixelRule):
    """Each is a flag of `memcap data import`, a keyword of `import_dataset` and a key under `data.`."""

    NEEDS_CAPTIONS: ClassVar[bool] = True

    split: str | None = None
    """Overrides the source's splits: train, val or test for every image, or hash."""
    no_images: bool = False
    """Read no image file."""
    max_bad_images: int | None = Field(None, ge=0)
    encoding: str | None = None
    """The encoding of the source's text; by default UTF-8."""
    sheet: str | None = None
    """A workbook's sheet; by default the one that holds captions."""
    records: str | None = None
    """A JMESPath to the records within a JSON document; by default they are found."""
    image_column: str | None = None
    """This and the other columns are a name or, for nested records, a JMESPath."""
    caption_column: Annotated[
        tuple[str, ...] | None, BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
    ] = None
    """One name, or several."""
    id_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    """Images that share its value get the same hashed split."""
    facts: Annotated[tuple[str, ...] | None, BeforeValidator(_names)] = None
    """The columns to keep as each image's facts, such as `[brand,colour]`, or `[]` for none. By default all others."""
    join: bool | None = None
    """Whether a caption file's lines, or a list's items, are one caption. By default only a list of words is."""
    keep_html: bool = False
    """Leave tags and entities in the captions."""

    @property
    def pixel_rule(self) -> PixelRule:
        return PixelRule(bands=self.bands, range=self.range)

    @property
    def named_columns(self) -> list[str]:
        names = [self.image_column, *(self.caption_column or ()), self.id_column, self.split_column, self.group_column]
        return [name for name in names if name]


class DataConfig(ImportOptions):
    """Where the images come from: `dataset` if it is set, else `source`, else `scenes`."""

    dataset: str | None = None
    """A dataset that is already imported. It is used where it lies."""
    source: str | None = None
    """An annotation file or folder to import, as `memcap data import` does."""
    images: str | None = None
    format: str | None = None
    name: str | None = None
    scenes: ScenesConfig | None = None
    """Generate the built-in scenes."""
