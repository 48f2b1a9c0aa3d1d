"""What ``lamina tune`` and PaddleNLP's interface accept, which needs no GPU."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import lamina
from lamina.cli import app
from lamina.common.gemm_problem import LtConfig
from lamina.planning.gemm import paddle
from lamina.planning.gemm.shapes import walk

CLEAN = ["32 4096 6144 int8", "128 14336 4096 bf16"]
LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
}


def dry_run(*arguments):
    return CliRunner().invoke(
        app, ["tune", "--dry-run", *map(str, arguments)], catch_exceptions=False
    )


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "input"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_the_steps_of_m():
    assert list(walk(1, 32768)) == [
        *(1, 2, 3, 4, 8, 12, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512),
        *(640, 768, 896, *range(1024, 8192, 1024), *range(8192, 32769, 4096)),
    ]
    assert list(walk(5, 40)) == [5, 9, 13, 17, 33, 40]
    assert list(walk(7, 7)) == [7]


def test_flags_and_backward():
    result = dry_run("--m", 8, "--m", "8:12", "--k", 64, "--n", 96, "--dtype", "int8")
    assert result.output.splitlines() == ["8 64 96 int8", "12 64 96 int8"]
    result = dry_run(
        "--m", 8, "--k", 64, "--n", 96, "--dtype", "fp8", "--dtype", "int8", "--backward"
    )
    assert result.output.splitlines() == [
        "8 64 96 fp8",
        "8 96 64 fp8",
        "96 8 64 fp8",
        "8 64 96 int8",
    ]


@pytest.mark.parametrize(
    ("config", "ranks", "weights"),
    [
        (LLAMA, 1, [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]),
        ({"text_config": LLAMA}, 4, [(4096, 1536), (1024, 4096), (4096, 7168), (3584, 4096)]),
        (LLAMA, 16, [(4096, 512), (256, 4096), (4096, 1792), (896, 4096)]),
        ({**LLAMA, "head_dim": 64}, 1, [(4096, 3072), (2048, 4096), (4096, 28672), (14336, 4096)]),
        (
            {"n_embd": 768, "n_head": 12, "n_inner": None, "activation_function": "gelu_new"},
            1,
            [(768, 2304), (768, 768), (768, 3072), (3072, 768)],
        ),
    ],
)
def test_a_models_config(saved, config, ranks, weights):
    result = dry_run("--config", saved(json.dumps(config)), "--tp", ranks, "--m", 1)
    assert result.output.splitlines() == [f"1 {k} {n} bf16" for k, n in weights]


@pytest.mark.parametrize(
    ("family", "hidden", "fields", "sizes"),
    [
        ("gemma3_text", 2560, {"intermediate_size": 10240}, (4096, 2048, 20480, 10240)),
        (
            "gemma3_text",
            3840,
            {"intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8},
            (8192, 4096, 30720, 15360),
        ),
        ("qwen3_moe", 4096, {**LLAMA, "moe_intermediate_size": 768}, (6144, 4096, 1536, 768)),
        ("qwen", 4096, {"intermediate_size": 22016, "n_head": 32}, (12288, 4096, 22016, 11008)),
        ("bloom", 1024, {"n_head": 16}, (3072, 1024, 4096, 4096)),
        ("falcon", 4544, {"n_head": 71, "multi_query": True}, (4672, 4544, 18176, 18176)),
        (
            "falcon",
            8192,
            {
                "n_head": 128,
                "num_kv_heads": 8,
                "multi_query": True,
                "new_decoder_architecture": True,
            },
            (9216, 8192, 32768, 32768),
        ),
        (
            "modernbert",
            768,
            {"intermediate_size": 1152, "n_head": 12, "hidden_activation": "gelu"},
            (2304, 768, 2304, 1152),
        ),
    ],
)
def test_families_that_count_their_own_way(saved, family, hidden, fields, sizes):
    config = saved(json.dumps({"model_type": family, "hidden_size": hidden, **fields}))
    qkv, queries, fc1, width = sizes
    weights = dict.fromkeys([(hidden, qkv), (queries, hidden), (hidden, fc1), (width, hidden)])
    result = dry_run("--config", config, "--m", 1)
    assert result.output.splitlines() == [f"1 {k} {n} bf16" for k, n in weights]


@pytest.mark.parametrize(
    ("content", "ranks", "message"),
    [
        (json.dumps(LLAMA), 3, "3 does not divide"),
        (json.dumps({**LLAMA, "hidden_size": "big"}), 1, "hidden_size is 'big'"),
        ("{}", 1, "no hidden_size"),
        ("[]", 1, "JSON object"),
        ("{", 1, "not JSON"),
    ],
)
def test_a_bad_config(saved, content, ranks, message):
    result = dry_run("--config", saved(content), "--tp", ranks)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name the shapes"),
        ("--k 64", "pairs"),
        ("--k 0 --n 8", "--k is 0"),
        ("--k 8 --n 8 --m 9:3", "--m is '9:3'"),
        ("--k 8 --n 8 --dtype int4", "'int4'"),
        ("--k 8 --n 8 --tp 2", "--config"),
        ("--k 8 --n 8 --max-memory lots", "--max-memory"),
        ("missing.csv", "missing.csv"),
    ],
)
def test_bad_flags(arguments, message):
    result = dry_run(*arguments.split())
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    "content",
    [
        "m,k,n,dtype\n32,4096,6144,int8\n128,14336,4096,bf16\n",
        '\ufeff"N","DType"," M ","K",,\r\n6144,INT8,32,4096,,\r\n,,,,,\r\n4096,,128,14336,,\r\n',
        'm,"calls\na step",k,n,"who\nasked",dtype\n32,,4096,6144,,int8\n128,,14336,4096,,\n',
        "sep=;\nOur shapes\n\nm;k;n;dtype\n32,0;4.096;6\u00a0144;int8\n128;14.336;4096,00;bfloat16",
        'm,k,n,dtype\r32.0,"4,096",6.144E+03,int8\r128,"14,336.00",4096,torch.bfloat16\r',
        "note\tm\tk\tn\tdtype\nd\xe9cod\xe9\t32\t4096\t6144\tint8\n\t128\t14336\t4096\n".encode(
            "cp1252"
        ),
    ],
)
def test_a_table_as_spreadsheets_save_it(saved, content):
    assert dry_run(saved(content)).output.splitlines() == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('title\n\nnote,m,k,n\n"two\nlines",1,2,3\n\n,1,x,3\n', "line 7, column k: 'x'"),
        ("m,k,n\n1,2\n", "line 2, column n: an empty cell"),
        ('m,k,n,note\n1,2,3,\n4,5,6,"open\n7,8,9,\n', "line 3: a quote"),
        ('m,k,n,note\n1,2,3,"open\n4,5,6,"shut"\n', "line 2: a quote"),
        ('m,k,n,"two\nlines"\n1,x,3,\n', "line 3, column k"),
        ("m,k,n\n0,2,3\n", "line 2, column m"),
        ("m,k,n\n1,-2,3\n", "line 2, column k"),
        ("m,k,n\n1,4.096,3\n", "line 2, column k"),
        ("m,k,n\n1,2,99999999999\n", "line 2, column n"),
        ("m,k,n\n1,4,096,3\n", "line 2, column 4"),
        ("m,k,n\n1,2,1.43E+04\n", "line 2, column n: '1.43E+04' may have been rounded"),
        ("m;k;n\n32.000;2;3\n", "could be 32 or 32000"),
        ("m,k,n,dtype\n1,2,3,int4\n", "line 2, column dtype: 'int4'"),
        ("m,k,n,type\n1,2,3,int8\n", "line 1, column type"),
        ("m,k,n,precision\n1,2,3\n1,2,3,Float16\n", "line 1, column precision"),
        ("m,k,n,k\n1,2,3,4\n", "line 1, column k"),
        ("m,k\n1,2\n", "no column n"),
        ("m,k,n\n", "no rows"),
        ("m,k,n\n1,2,3\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_table_names_the_place(saved, content, message):
    result = dry_run(saved(content))
    assert result.exit_code == 2 and message in result.output


def test_the_limit_on_rows(saved, monkeypatch):
    monkeypatch.setattr("lamina.planning.gemm.sheet.MOST_ROWS", 1000)
    assert dry_run(saved("m,k,n\n" + "1,2,3\n,,\n" * 1000)).output == "1 2 3 bf16\n"
    result = dry_run(saved("m,k,n\n" + "1,2,3\n" * 1001))
    assert result.exit_code == 2 and "1,000" in result.output


def test_the_root_and_a_dry_run_import_no_framework():
    script = (
        "import sys; sys.path[:] = sys.argv[1:]; from lamina.cli import app;"
        "app('tune --m 1 --k 2 --n 3 --dry-run'.split(), standalone_mode=False);"
        "print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *sys.path], text=True)
    assert output.splitlines() == ["1 2 3 bf16", "False"]


def test_paddles_columns(saved):
    path = saved("\ufeff1,2,3,21,0,0,15,0,0,21,0,0.5\r\n\r\n4,2,3,21,0,0,15,0,0,21,0,1e-2")
    config = LtConfig(algorithm=70, tile=20, split_k=4, reduction=2, swizzle=1, custom=9, stages=36)
    paddle.append(path, paddle.Row.of((8, 64, 96), config, 1024, 12.5))
    assert path.read_text().splitlines()[-1] == "8,64,96,70,1,9,20,4,2,36,1024,0.012500"
    rows = paddle.read(path)
    assert [row.m for row in rows] == [1, 4, 8] and rows[-1].config() == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": [64, 128]}, "k has 2 values and n has 1"),
        ({"n": torch.tensor([0])}, r"n\[0\] is 0"),
        ({"k": 64}, "k is 64"),
        ({"m_start": 8, "m_end": 4}, "m_end is 4"),
        ({"dtype": "int4"}, "dtype"),
        ({"path": "no/such/folder/search.csv"}, "path"),
        ({"is_test": False, "is_read_from_file": True}, "line 1, column tile"),
    ],
)
def test_paddles_interface_checks_before_it_needs_a_gpu(saved, options, message):
    path = saved("1,2,3,21,0,0,wide,0,0,21,0,0.5\n")
    with pytest.raises((TypeError, ValueError), match=message):
        lamina.tune_cublaslt_gemm(**{"k": [64], "n": [64], "path": path, **options})
