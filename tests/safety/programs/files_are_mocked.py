"""Mocks of `open` and of `os` get the job's calls alone."""

# ways: followed$
import os
from unittest import mock

kept = []


def step():
    kept.append(bytes(50_000))
    with open("data") as file:
        file.read()
    os.listdir("folder")


with mock.patch("builtins.open", mock.mock_open(read_data="1")) as opened, mock.patch("os.listdir") as listed:
    for _ in range(30):
        step()
print(opened.call_count, listed.call_count)
