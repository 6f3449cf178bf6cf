import csv

import pytest
from PIL import Image

from memcap_ray import Captioner
from memcap_ray.data.importer import import_dataset
from tests import support

CHINESE = {
    "red": "一只红色的猫，趴在2张桌子上。",
    "green": "草地上有一条狗。它在跑！",
    "blue": "蓝天下停着一辆“BMW”汽车。",
}
OTHERS = {"red": "Красная кошка спит на столе.", "green": "كلب يركض على العشب.", "blue": "नीले आसमान में पतंग."}


@pytest.mark.parametrize(
    ("captions", "encoding"), [(CHINESE, "gb18030"), (OTHERS, "utf-16")], ids=["Chinese", "others"]
)
def test_captions_in_other_scripts_train_and_come_back_intact(folder, tmp_path, captions, encoding):
    rows = [["图片", "描述", "split"]]
    for colour, caption in captions.items():
        for number in range(10):
            image = Image.new("RGB", (48, 48), "white")
            image.paste(colour, (18, 18, 26 + number % 4, 26 + number // 4))
            image.save(folder / f"照片{colour}{number}.png")
            rows.append([f"照片{colour}{number}.png", caption, "train" if number else "val"])
    with (folder / "表.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file).writerows(rows)

    dataset = import_dataset(folder, tmp_path / "out", encoding=encoding, image_column="图片", caption_column="描述")
    support.store_features(dataset)
    model = support.train_here(dataset, tmp_path, "train.epochs=14", "train.average_epochs=0")
    said = Captioner.load(model.source).caption([folder / f"照片{colour}0.png" for colour in captions])
    assert said == list(captions.values())
