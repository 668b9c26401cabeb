"""The three passes over a chunk of logits. `ops/vocabulary_loss.py` says what each returns."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bertscale.ops.triton.common import load, load_by_row, store, tile

_FLOOR = constexpr(-1e30)  # minus infinity would give NaN where it is taken from itself
_TILES_PER_BAND = 8  # a program leaves one row of sums for a band of rows


def summarize(logits: Tensor, labels: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    num_rows, width = logits.shape
    rows, columns = tile(width, 2048)
    best, total, label_logit = (logits.new_empty(num_rows, dtype=torch.float32) for _ in range(3))
    results = best, torch.empty_like(labels), total, label_logit
    _summarize[(triton.cdiv(num_rows, rows),)](logits, labels, *results, start, num_rows, width, rows, columns)
    return results


def compare(student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    num_rows, width = student_logits.shape
    rows, columns = tile(width, 2048)
    compared = student_logits.new_empty(3, num_rows, dtype=torch.float32)
    _compare[(triton.cdiv(num_rows, rows),)](
        student_logits, teacher_logits, compared, 1 / temperature, num_rows, width, rows, columns
    )
    return compared


def to_gradient(
    logits: Tensor,
    labels: Tensor,
    start: int,
    hard: Tensor,
    teacher_logits: Tensor | None,
    soft: Tensor | None,
    temperature: float,
) -> Tensor:
    num_rows, width = logits.shape
    rows, columns = tile(width, 256)
    bands = triton.cdiv(num_rows, _TILES_PER_BAND * rows)
    sums = hard.new_empty(bands, width)
    _to_gradient[(bands * triton.cdiv(width, columns),)](
        logits, labels, hard, teacher_logits, soft, sums, 1 / temperature, start, num_rows,
        _TILES_PER_BAND, width, rows, columns,
    )  # fmt: skip
    return sums.sum(0)


@triton.jit(do_not_specialize=["start", "num_rows"])
def _summarize(
    Logits: tensor, Labels: tensor, Best: tensor, BestId: tensor, Total: tensor, LabelLogit: tensor,
    start: int, num_rows: int, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_rows
    Logits += rows.to(tl.int64) * WIDTH
    best = tl.full([ROWS], _FLOOR, tl.float32)
    best_column = tl.zeros([ROWS], tl.int32)
    total = tl.zeros([ROWS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        x = load(Logits[:, None] + columns, is_row[:, None] & (columns < WIDTH))
        x = tl.where(columns < WIDTH, x, _FLOOR)
        largest, column = tl.max(x, 1, return_indices=True)
        best_column = tl.where(largest > best, first + column, best_column)
        largest = tl.maximum(best, largest)
        total = total * tl.exp(best - largest) + tl.sum(tl.exp(x - largest[:, None]), 1)
        best = largest

    label_column = tl.load(Labels + rows, is_row, 0) - start
    label_logit = load(Logits + label_column, is_row & (label_column >= 0) & (label_column < WIDTH))
    tl.store(Best + rows, best, is_row)
    tl.store(BestId + rows, (start + best_column).to(tl.int64), is_row)
    tl.store(Total + rows, total, is_row)
    tl.store(LabelLogit + rows, label_logit, is_row)


@triton.jit(do_not_specialize=["num_rows"])
def _compare(
    Student: tensor, Teacher: tensor, Compared: tensor, coldness: float, num_rows: int,
    WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    student_top = tl.full([ROWS, 1], _FLOOR, tl.float32)
    teacher_top = tl.full([ROWS, 1], _FLOOR, tl.float32)
    student_total = tl.zeros([ROWS, 1], tl.float32)
    teacher_total = tl.zeros([ROWS, 1], tl.float32)
    lead = tl.zeros([ROWS, 1], tl.float32)  # of the teacher's logits over the student's, weighted as `teacher_total` is
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < num_rows) & (columns < WIDTH)
        at = rows.to(tl.int64) * WIDTH + columns
        student = tl.where(columns < WIDTH, load(Student + at, inside) * coldness, _FLOOR)
        top = tl.maximum(student_top, tl.max(student, 1, keep_dims=True))
        student_total = student_total * tl.exp(student_top - top) + tl.sum(tl.exp(student - top), 1, keep_dims=True)
        student_top = top

        teacher = tl.where(columns < WIDTH, load(Teacher + at, inside) * coldness, _FLOOR)
        top = tl.maximum(teacher_top, tl.max(teacher, 1, keep_dims=True))
        fade = tl.exp(teacher_top - top)
        weights = tl.exp(teacher - top)
        teacher_total = teacher_total * fade + tl.sum(weights, 1, keep_dims=True)
        lead = lead * fade + tl.sum(weights * (teacher - student), 1, keep_dims=True)
        teacher_top = top

    student_log = student_top + tl.log(student_total)
    teacher_log = teacher_top + tl.log(teacher_total)
    tl.store(Compared + rows, student_log, rows < num_rows)
    tl.store(Compared + num_rows + rows, teacher_log, rows < num_rows)
    tl.store(Compared + 2 * num_rows + rows, lead / teacher_total + student_log - teacher_log, rows < num_rows)


@triton.jit(do_not_specialize=["start", "num_rows"])
def _to_gradient(
    Logits: tensor, Labels: tensor, Hard: tensor, Teacher: tensor, Soft: tensor, Sums: tensor,
    coldness: float, start: int, num_rows: int, TILES: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    across: constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    band = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(band * TILES * ROWS, tl.minimum((band + 1) * TILES * ROWS, num_rows), ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < num_rows) & (columns < WIDTH)
        at = rows.to(tl.int64) * WIDTH + columns
        x = tl.where(inside, load(Logits + at, inside), _FLOOR)
        gradient = tl.exp(x - load_by_row(Hard, first, num_rows, ROWS))
        gradient *= load_by_row(Hard + num_rows, first, num_rows, ROWS)
        is_label = start + columns == load_by_row(Labels, first, num_rows, ROWS).to(tl.int32)
        gradient = tl.where(is_label, load_by_row(Hard + 2 * num_rows, first, num_rows, ROWS), gradient)
        if Teacher is not None:
            teacher = tl.where(inside, load(Teacher + at, inside), _FLOOR)
            q = tl.exp(x * coldness - load_by_row(Soft, first, num_rows, ROWS))
            p = tl.exp(teacher * coldness - load_by_row(Soft + num_rows, first, num_rows, ROWS))
            gradient += q * load_by_row(Soft + 2 * num_rows, first, num_rows, ROWS)
            gradient -= p * load_by_row(Soft + 3 * num_rows, first, num_rows, ROWS)
        store(Logits + at, gradient, inside)
        sums += gradient
    tl.store(Sums + band.to(tl.int64) * WIDTH + columns, tl.sum(sums, 0, keep_dims=True), columns < WIDTH)
