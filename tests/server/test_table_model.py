import os

import pytest
from table_model import check_against_model

from postgres import STORAGES, storage_flag
from support import Server


@pytest.mark.parametrize("seed", range(int(os.environ.get("VECREDUCE_TEST_SEEDS", "2"))))
@pytest.mark.parametrize("storage", STORAGES)
def test_tables_agree_with_a_plain_model_across_kills(tmp_path, storage, seed):
    kept = storage_flag(storage, tmp_path)
    check_against_model(lambda: Server(kept), seed)
