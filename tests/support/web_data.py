"""Generates pages that pass every cleaning step."""

import random

ENGLISH_TEXT = (
    "the the of and and to that with have be was were this which their would could about after before miller baker "
    "river village morning winter market bridge garden letter window harvest neighbor children journey weather "
    "carried counted watched opened finished walked thought brought should through without little early quietly "
    "together always another something everything nothing because during between against "
)
CHINESE_TEXT = (
    "的 的 在 是 和 了 也 有 我们 他们 因为 所以 但是 已经 可以 没有 这个 那些 时候 地方 村庄 河流 早晨 "
    "冬天 市场 花园 窗户 邻居 孩子 天气 发现 认为 开始 完成 带来 打开 看见 一起 总是 非常 安静 重要 生活 工作 "
    "问题 历史 "
)


def generate_line(rng, is_chinese=False):
    if is_chinese:
        return "".join(rng.choices(CHINESE_TEXT.split(), k=24)) + "。"
    return " ".join(rng.choices(ENGLISH_TEXT.split(), k=24)).capitalize() + "."


def generate_pages(count, seed=0, is_chinese=False, line_count=8):
    rng = random.Random(seed)
    return ["\n".join(generate_line(rng, is_chinese) for _ in range(line_count)) for _ in range(count)]


def write_wet_file(path, texts):
    with path.open("wb") as file:
        for content in map(str.encode, texts):
            header = f"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Type: text/plain\r\nContent-Length: {len(content)}"
            file.write(header.encode() + b"\r\n\r\n" + content + b"\r\n\r\n")
    return path
