"""Mocks of `open`, of `os` and of psutil get the job's calls alone."""

# ways: followed$
import os
from unittest import mock

import psutil

kept = []


def step():
    kept.append(bytes(50_000))
    with open("data") as file:
        file.read()
    os.listdir("folder")
    psutil.virtual_memory()


with (
    mock.patch("builtins.open", mock.mock_open(read_data="1")) as opened,
    mock.patch("os.listdir") as listed,
    mock.patch("psutil.virtual_memory") as asked,
):
    for _ in range(30):
        step()
print(opened.call_count, listed.call_count, asked.call_count)
