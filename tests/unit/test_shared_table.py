"""A worker process gets the same table as the flow."""

from dataclasses import fields, replace

import numpy as np

from fsengine import Spec
from fsengine.io.storage import Directory
from fsengine.pipeline.run import prepare_dataset
from fsengine.preprocessing.problem import Problem
from fsengine.preprocessing.table import Table
from fsengine_tasks.shared_table import share_problem
from helpers import make_planted_frame


def test_every_field_of_the_table_reaches_a_worker(tmp_path):
    dataset = prepare_dataset(make_planted_frame(), Spec(target="y"))
    table = replace(dataset.table, key_labels=("c3",), location=np.ones((600, 2)))
    problem = Problem.from_dataset(replace(dataset, table=table))
    with share_problem(problem, Directory(str(tmp_path))) as reference:
        loaded = reference.load().table
    for field in fields(Table):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(table, field.name), field.name)
