"""The file readers, through the public functions and on real ranks."""

from pathlib import Path

import numpy
import pandas
import pytest
from PIL import Image

from fleet import data, train
from tests.data.test_training import on_ranks

FRAME = pandas.DataFrame({"id": range(101), "x": [n / 4 for n in range(101)], "name": [f"n{n}" for n in range(101)]})


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda path: FRAME.to_parquet(path), data.read_parquet),
        (lambda path: FRAME.to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig"), data.read_csv),
        (lambda path: FRAME.to_json(path, orient="records", lines=True), data.read_json),
    ],
    ids=["parquet", "csv", "json"],
)
def test_one_file_on_s3_is_shared_out_with_every_row_once(cluster, s3, write, read):
    write("rows")
    url = f"{s3.prefix()}/rows"
    s3.client.upload_file("rows", s3.bucket, url.split("/", 3)[3])
    datasets = {"rows": read(url, shuffle="files", override_num_blocks=7)}
    config = train.DataConfig(unequal_split_datasets=["rows"])
    seen, _ = on_ranks(lambda: list(train.get_dataset_shard().iter_rows()), 3, datasets, config)
    rows = [row for rank in seen for row in rank]
    assert rows != FRAME.to_dict("records")
    assert sorted(rows, key=lambda row: row["id"]) == FRAME.to_dict("records")


def test_images_are_shuffled_filtered_and_batched():
    for shade in range(40):
        Path(folder := f"images/{('even', 'odd')[shade % 2]}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5 + shade, 9), (shade,) * 3).save(f"{folder}/{shade}.png")
    images = data.read_images("images", size=(4, 6), include_paths=True).random_shuffle()
    labelled = images.filter(lambda row: "/odd/" in row["path"]).map(lambda row: {"image": row["image"]})
    [batch] = labelled.iter_torch_batches()
    assert batch["image"].shape == (20, 4, 6, 3)
    assert numpy.sort(batch["image"][:, 0, 0, 0]).tolist() == list(range(1, 40, 2))


def test_a_file_that_the_nodes_cannot_see_fails_the_job_with_advice(cluster):
    FRAME.to_parquet("rows.parquet")
    rows = data.read_parquet("rows.parquet")
    Path("rows.parquet").unlink()
    with pytest.raises(train.TrainingFailedError, match=r"(?s)rows\.parquet.*materialize"):
        on_ranks(lambda: list(train.get_dataset_shard().iter_rows()), 1, {"rows": rows})
