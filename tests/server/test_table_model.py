import os

import pytest
from table_model import check_against_model

from support import Server


@pytest.mark.parametrize("seed", range(int(os.environ.get("VECREDUCE_TEST_SEEDS", "2"))))
def test_tables_agree_with_a_plain_model_across_kills(tmp_path, seed):
    check_against_model(lambda: Server(f"--data_dir={tmp_path}"), seed)
