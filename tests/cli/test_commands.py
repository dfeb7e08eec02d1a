import inspect
import json
import os
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import ARX, NOISY, B
from runs import describe_fit, fit_arx
from scipy.io import wavfile

import gajax
from gajax.cli import main, output
from gajax.cli.arguments import create_parsers
from gajax.cli.error_formatting import format_for_cli

FIT = f'fit "{ARX}" run.csv --bound a=-1:1 --bound b=0:2 --seeds 3'
GA = "--method ga,generations=30"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(NOISY).to_csv("run.csv", index=False)


@pytest.fixture
def run_command(capsys):
    def run_command(command_line, status=0):
        exit_status = main(shlex.split(command_line))
        stdout, err = capsys.readouterr()
        assert exit_status == status, err
        assert (stdout if status == 2 else "") == ""
        return err if status == 2 else stdout

    return run_command


@pytest.fixture
def capture_fit_options(run_command, monkeypatch):
    """Return a function from a command line to the arguments that it passes to `gajax.fit`."""
    result, calls = fit_arx(30), []
    monkeypatch.setattr(
        gajax, "fit", lambda *args, **kwargs: calls.append((args, kwargs)) or result
    )

    def capture_fit_options(command_line):
        run_command(command_line)
        (model, data), options = calls.pop()
        return {"model": model, "data": [table.source for table in data], **options}

    return capture_fit_options


def test_every_fit_option_has_flag():
    flags = vars(create_parsers()[1]["fit"].parse_args(["model"]))
    options = inspect.signature(gajax.fit).parameters
    # `integrator` is an object.
    assert options.keys() - flags.keys() == {"bounds", "columns", "integrator"}
    assert {"bound", "column"} <= flags.keys()


def test_fit_text_json_and_files_match_library_result(run_command):
    fit = fit_arx(30)
    json_output = json.loads(
        run_command(f"{FIT} {GA} --json --out a.gajax"), parse_constant=pytest.fail
    )
    assert [json_output[name] for name in ("params", "loss", "stderr")] == [
        fit.params,
        fit.loss,
        fit.stderr,
    ]
    assert describe_fit(gajax.load("a.gajax")) == describe_fit(fit)
    assert run_command("report a.gajax --out a.csv --out a.svg") == f"{gajax.load('a.gajax')}\n"
    assert pd.read_csv("a.csv", index_col=0)["value"].to_dict() == pytest.approx(fit.params)
    assert "<svg" in Path("a.svg").read_text()


def test_commands_output_derived_quantities_bands_and_bode_plot(run_command):
    fit = fit_arx(30)
    fit.save("a.gajax")
    gain = fit.derive("b/(1 - a)")
    json_output = json.loads(
        run_command("report a.gajax --derive 'b/(1 - a)' --json --plot bode --out a.svg")
    )
    assert json_output["derived"]["b/(1 - a)"]["stderr"] == pytest.approx(gain.stderr)
    assert json_output["log_likelihood"] == pytest.approx(fit.log_likelihood)
    assert "phase (degrees)" in Path("a.svg").read_text()
    assert f"b/(1 - a) = {gain.value:.7g} ±" in run_command("report a.gajax --derive 'b/(1 - a)'")
    for _ in range(2):
        run_command("simulate a.gajax run.csv --interval prediction --level 0.9 --out band.csv")
    expected = fit.simulate(NOISY, interval="prediction", level=0.9)
    pd.testing.assert_frame_equal(pd.read_csv("band.csv"), expected)


@pytest.mark.slow
def test_json_has_null_for_nonfinite_stderr(run_command):
    command_output = run_command(
        f'fit "{ARX}" run.csv --bound a=-1:1 --bound b=0:2 --rows :3 {GA} --json'
    )
    assert json.loads(command_output)["stderr"] == {"a": None, "b": None}


def test_flags_and_toml_give_equal_options(capture_fit_options):
    Path("study").mkdir()
    Path("run.csv").rename("study/run.csv")
    Path("study/model.txt").write_bytes(b"\xef\xbb\xbfy = a*x\r\n")
    Path("study/run.toml").write_text(
        """model = "model.txt"
        data = "run.csv"
        outputs = ["y", "z"]
        rows = "2:"
        seeds = [8, 16]
        stiff = false
        loss_scale = 0.5
        weights = {y = "w", z = 2}
        method = {name = "ga", mutation = 0.02, extinction_after = "none"}
        columns = {x = 0, y = ["z 1", "z 2"]}
        [bounds]
        a = [-1, inf]
        b = 0.5
        c = {lower = 1e-3, scale = "log", per_experiment = true}
        d = "UQ9.3"
        """
    )
    expected = {
        "model": "y = a*x\n",
        "data": ["run.csv"],
        "outputs": ["y", "z"],
        "rows": slice(2, None),
        "seeds": range(8, 16),
        "stiff": False,
        "loss_scale": 0.5,
        "weights": {"y": "w", "z": 2},
        "method": gajax.GA(mutation=0.02, extinction_after=None),
        "columns": [{"x": 0, "y": "z 1"}, {"x": 0, "y": "z 2"}],
        "bounds": {
            "a": (-1, np.inf),
            "b": (0.5, 0.5),
            "c": gajax.Param(1e-3, scale="log", per_experiment=True),
            "d": gajax.FixedPoint(9, 3, signed=False),
        },
    }
    assert capture_fit_options("fit study/run.toml") == expected
    assert expected == capture_fit_options(
        "fit study/model.txt --outputs y,z --rows 2: --seeds 8:16 --no-stiff study/run.csv "
        "--loss-scale 0.5 --weights y=w --weights z=2 --column x=0 --column 'y=z 1' "
        "--method GA,mutation=0.02,extinction_after=none --column 'y=z 2' --bound a=-1:inf "
        "--bound b=0.5 --bound c=1e-3:,log,per_experiment --bound d=UQ9.3"
    )
    overridden = capture_fit_options(
        "fit study/run.toml --seeds 2 --column y=u --bound b=1 --method hybrid"
    )
    assert overridden == expected | {
        "seeds": 2,
        "columns": {"x": 0, "y": "u"},
        "bounds": expected["bounds"] | {"b": (1, 1)},
        "method": gajax.Hybrid(),
    }


def test_parses_guess_start_time_and_device(capture_fit_options):
    options = capture_fit_options("fit y=a*u run.csv --guess a=0.5 --start-time 0 --device cpu")
    assert [options[name] for name in ("guess", "start_time", "device")] == [{"a": 0.5}, 0, "cpu"]


def test_parses_global_bound_network_and_optimizer(capture_fit_options):
    options = capture_fit_options(
        "fit network,hidden=4:2,recurrent run.csv --bound=-2:2 --method adam,steps=1e3"
    )
    assert (options["model"].hidden, options["model"].recurrent) == ([4, 2], True)
    assert (options["bounds"], str(options["method"])) == ((-2, 2), "Gradient(adam, steps=1000)")


def test_job_arrays_merge_resume_and_replay(run_command):
    run_command(f"{FIT} {GA} --seeds 0:2 --out 0.gajax")
    run_command(f"{FIT} {GA} --seeds 2:3 --checkpoint 1.gajax")
    run_command("merge 1.gajax 0.gajax --out all.gajax")
    run_command("resume all.gajax --method ga,generations=50 --out longer.gajax")
    assert describe_fit(gajax.load("all.gajax")) == describe_fit(fit_arx(30))
    assert describe_fit(gajax.load("longer.gajax")) == describe_fit(fit_arx(50))
    assert "The bits match" in run_command("replay longer.gajax --data run.csv")
    pd.DataFrame(NOISY).mul(2).to_csv("run.csv", index=False)
    replay_report = json.loads(run_command("replay longer.gajax --data run.csv --json", status=1))
    assert "'u' in run.csv was 2.0 in row 0" in replay_report["differences"][0]


def test_simulate_writes_csv_and_wav(run_command):
    fit = fit_arx(30)
    fit.save("a.gajax")
    expected = fit.simulate(NOISY)["y"].to_numpy()
    assert [*map(float, run_command("simulate a.gajax run.csv --warmup 3").split()[1:])] == [
        *expected
    ]
    assert "--rate" in run_command("simulate a.gajax run.csv --out a.wav", status=2)
    pd.DataFrame(NOISY).assign(time=np.arange(8) / 8000).to_csv("timed.csv", index=False)
    run_command("simulate a.gajax timed.csv --column t=time --out a.wav")
    sample_rate, samples = wavfile.read("a.wav")
    assert sample_rate == 8000
    assert samples / 2**15 == pytest.approx(expected / np.abs(expected).max(), abs=1e-4)


def test_csv_escapes_formula_prefixes_in_names():
    output.write_table(pd.DataFrame({"=1+1": [-1.5]}, ["@a"]), "a.csv", index=True)
    assert Path("a.csv").read_text().split() == [",'=1+1", "'@a,-1.5"]


@pytest.mark.slow
def test_each_command_overwrites_outputs_and_supports_report(run_command):
    rows = [(well, x, slope * x) for well, slope in (("A", 2), ("B", 3)) for x in range(1, 6)]
    pd.DataFrame(rows, columns=["well", "x", "y"]).to_csv("plate.csv", index=False)
    for _ in range(2):
        run_command("each y=a*x plate.csv --by well --out fits.csv --out fits.gajax")
    assert [*pd.read_csv("fits.csv")["a"]] == pytest.approx([2, 3])
    assert json.loads(run_command("report fits.gajax --json"))["params"]["a"] == pytest.approx(
        [2, 3]
    )


def test_compare_command_matches_library_result(run_command):
    command_line = f"{FIT} --method ga --sweep mutation=0.01:0.1 --evaluations 2000".replace(
        "fit", "compare"
    )
    json_output = json.loads(run_command(f"{command_line} --json --out race.csv"))
    expected = gajax.compare(
        ARX, NOISY, bounds=B, methods=gajax.GA(mutation=0.1), evaluations=2000, seeds=3
    )
    assert json_output["methods"]["mutation=0.1"]["median"] == expected.to_frame()["median"].item()
    assert list(pd.read_csv("race.csv")["method"]) == list(json_output["methods"])


def test_columns_reports_detected_format_and_parse_errors(run_command):
    Path("a.csv").write_bytes(
        b"\xef\xbb\xbf x ; y;y;z\r\n(s);(m);(m);(m)\r\n1;0,5;1;high\r\n2;;2;3\r\n"
    )
    command_output = run_command("columns a.csv")
    assert "separator: semicolon" in command_output
    assert "y (m)  first 0.5, from 0.5 to 0.5, 1 missing" in command_output
    assert (
        "'high' in line 3" in json.loads(run_command("columns a.csv --json"))["columns"][3]["fault"]
    )
    assert "2 columns named 'y'" in run_command("fit y=a*x a.csv", status=2)


def test_columns_reports_censored_and_complex_values(run_command):
    Path("a.csv").write_text("c,Z\n4,1+2j\n<0.5,3-1j\n")
    assert run_command("columns a.csv").endswith("0.5 to 4, 1 censored\n  1  Z  complex\n")


def test_long_format_file_lists_names_and_suggests_long_flag(run_command):
    Path("a.csv").write_text("t,species,value\n0,A,5\n1,A,2\n1,B,high\n2,B,3\n")
    command_output = run_command("columns a.csv")
    assert "species  text: A, B\n" in command_output
    assert "'high' in line 4" in command_output
    assert "--long NAMES,VALUES." in run_command("fit A=a*t a.csv", status=2)


def test_ambiguous_dates_suggest_date_order_flag(run_command):
    Path("a.csv").write_text("t,y\n01/02/2024,1\n02/02/2024,2\n")
    assert "--date-order dmy or --date-order mdy." in run_command("fit y=a*t a.csv", status=2)
    assert "to 86400" in run_command("columns a.csv --date-order dmy")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fot", "invalid choice: 'fot'"),
        ("fit y=a*u", "data argument is missing"),
        ("fit model.txt run.csv", "Cannot open 'model.txt'"),
        ("fit y=a*u nothing.csv", "no file 'nothing.csv'"),
        (f"{FIT} --bound a=x:1", "not LOW:HIGH"),
        (f"{FIT} --bound a=0,5", "period as the decimal separator"),
        (f"{FIT} --bound a=0:1,integer=maybe", "true or false"),
        (f"{FIT} --bound a=0:1,accuracy=fine", "must be a number"),
        (f"{FIT} --bound 0:1", "NAME=VALUE"),
        (f"{FIT} --method simplex", "no method 'simplex'"),
        (f"{FIT} --method ga,size=3", "'size' is not a setting"),
        (f"{FIT} --method ga,population=many", "population must be"),
        (f"{FIT} --seeds 8:", "--seeds 8: requires integers"),
        (f"{FIT} --rows 5", "--rows 5 requires"),
        (f"{FIT} --checkpoint run.csv", "not a gajax result"),
        (f"{FIT} --out run.csv", "would replace the input"),
        (f"{FIT} --checkpoint r.html --out ./r.html", "would replace the checkpoint"),
        (f"{FIT} --out a.xlsx", "Use one of the extensions"),
        ("fit y=a*t run.csv", "Pass --column t=..., or the sample interval as --dt."),
        (f"{FIT} --method ga,generations=2e9 --out no/a.gajax", "Cannot write 'no/a.gajax'"),
        ("resume nothing.gajax", "Cannot open"),
    ],
)
def test_invalid_command_prints_one_line_and_modifies_no_file(command_line, message, run_command):
    original_bytes = Path("run.csv").read_bytes()
    (error_line,) = run_command(command_line, status=2).splitlines()
    assert message in error_line
    assert Path("run.csv").read_bytes() == original_bytes
    assert os.listdir() == ["run.csv"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model = y", "not valid TOML"),
        (b"data = 'run.csv'", "requires a line such as model"),
        (b"model = 'y=a*u'\nseads = 3", "--seads=3"),
        (b"model = 'y=a*u'\nholdout = 'half'", "invalid float value: 'half'"),
        (b"model = 'y=\xb5*u'", "not UTF-8"),
    ],
)
def test_invalid_run_file_error_includes_file_name(content, message, run_command):
    Path("run.toml").write_bytes(content)
    error_output = run_command("fit run.toml", status=2)
    assert "run.toml" in error_output
    assert message in error_output


def test_write_failure_saves_result_to_temporary_file(capsys, monkeypatch, tmp_path):
    def fit_and_remove_directory(*args, **options):
        Path("results").rmdir()
        return result

    result = fit_arx(30)
    Path("results").mkdir()
    monkeypatch.setattr(gajax, "fit", fit_and_remove_directory)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(shlex.split(f"{FIT} --out results/a.gajax")) == 2
    stdout, err = capsys.readouterr()
    assert stdout == f"{result}\n"
    assert describe_fit(gajax.load(err.split("saved to ")[1].strip(".\n"))) == describe_fit(result)


@pytest.mark.slow
def test_decimal_comma_file_matches_standard_csv(run_command, shared_data):
    source_path = shared_data / "messy" / "semicolon_decimal_comma.csv"
    Path("clean.csv").write_text(source_path.read_text().replace(",", ".").replace(";", ","))
    command_line = 'fit "Output[k] = a*Output[k-1] + b*Input[k-1] + c" --seeds 2 --json'
    assert run_command(f"{command_line} {shlex.quote(str(source_path))}") == run_command(
        f"{command_line} clean.csv"
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    ("python", "flags"),
    [
        ("or try stiff=True.", "or try --stiff."),
        ("Use weights='balanced', or weights=1 if", "Use --weights balanced, or --weights 1 if"),
        ("such as bounds={'n': (0, 20), 'a': 0.5}.", "such as --bound n=0:20 --bound a=0.5."),
        ("as bounds={'a': (0, None)}", "as --bound a=0:"),
        ("Fix it with bounds=, or split with by=.", "Fix it with --bound, or split with --by."),
        ('name it: columns={"u": "Heater 1"}', 'name it: --column "u=Heater 1"'),
        ("such as rows=slice(100, None).", "such as --rows 100:."),
        ("holdout=0.3. The model's dt=", "--holdout 0.3. The model's --dt"),
        ("use gajax.read(path, skip=3, header=False).", "use --skip 3 --no-header."),
        ('gajax.read(path, separator=";")', '--separator ";"'),
        ("Give Param(bits=...) or", "Give --bound NAME=LOW:HIGH,bits=... or"),
        ("Use method=gajax.Hybrid(seconds=10).", "Use --method hybrid,seconds=10."),
        ("outputs=['y', 'z']", "--outputs y,z"),
        ('long=("species", "value")', "--long species,value"),
        ("loss_scale must be positive", "--loss-scale must be positive"),
        ("Call gajax.compare in place of fit", "Call `gajax compare` in place of fit"),
        ("Cannot read 'by=a*dt='", "Cannot read 'by=a*dt='"),
        ("In --method adam,steps=0, --seed=1 is", "In --method adam,steps=0, --seed=1 is"),
        ("evaluations=5 is too few", "evaluations=5 is too few"),
    ],
)
def test_python_options_in_messages_are_converted_to_flags(python, flags):
    assert format_for_cli(python, "fit") == flags


@pytest.mark.slow
def test_printed_warnings_refer_to_flags(run_command):
    warning_messages = json.loads(run_command("fit y=a*b*u run.csv --json --out a.gajax"))[
        "warnings"
    ]
    assert "--bound" in "".join(warning_messages)
    assert "bounds=" not in "".join(warning_messages) + run_command("report a.gajax")
    assert "bounds=" in "".join(gajax.load("a.gajax").warnings)


@pytest.mark.slow
def test_outputs_overwrite_previous_outputs_but_not_data_files(run_command):
    fit_arx(30).save("a.gajax")
    pd.DataFrame(NOISY)[["y"]].to_csv("mon.csv", index=False)
    wavfile.write("mon.wav", 8000, np.ones(9, np.int16))
    Path("mon.json").write_text('{"params": {"a": 1}}')
    np.savez("mon.npz", y=[1, 2])
    original_bytes = {path: path.read_bytes() for path in Path().glob("mon.*")}
    for command, extensions in [
        ("report a.gajax", "csv json npz html pdf"),
        ("simulate a.gajax run.csv --rate 8000", "csv wav"),
    ]:
        for extension in extensions.split():
            run_command(f"{command} --out {command[0]}.{extension}")
            run_command(f"{command} --out {command[0]}.{extension}")
            if Path(f"mon.{extension}").exists():
                assert "overwritten" in run_command(f"{command} --out mon.{extension}", status=2)
    assert "overwritten" in run_command(f"fit {ARX!r} --out mon.csv run.csv", status=2)
    for write in (fit_arx(30).to_csv, fit_arx(30).report, fit_arx(30).save):
        for data in ("mon.csv", "s.csv"):
            with pytest.raises(ValueError, match="overwritten"):
                write(data)
    assert original_bytes == {path: path.read_bytes() for path in Path().glob("mon.*")}
    assert json.loads(Path("r.json").read_text())["params"] == fit_arx(30).params
    assert gajax.read("s.csv").numbers("y").tolist() == [*fit_arx(30).simulate(NOISY)["y"]]


@pytest.mark.allows_fit_warnings
def test_interrupted_run_does_not_overwrite_completed_result(run_command, monkeypatch):
    def raise_interrupted(*args, **options):
        raise gajax.Interrupted(partial_fit)

    partial_fit = fit_arx(3)
    run_command(f"{FIT} {GA} --out a.gajax --out a.csv")
    original_bytes = [Path(name).read_bytes() for name in ("a.gajax", "a.csv")]
    monkeypatch.setattr(gajax, "fit", raise_interrupted)
    run_command(f"{FIT} {GA} --out a.gajax --out a.csv --out new.csv", status=130)
    assert [Path(name).read_bytes() for name in ("a.gajax", "a.csv")] == original_bytes
    assert gajax.load("a.interrupted.gajax").params == partial_fit.params
    assert Path("new.csv").read_bytes() == Path("a.interrupted.csv").read_bytes()


@pytest.mark.slow
def test_likelihood_fit_outputs_derived_quantity_and_band(run_command):
    counts = [3, 5, 2, 4, 6, 4, 3, 5]
    pd.DataFrame({"t": range(8), "n": counts}).to_csv("counts.csv", index=False)
    stdout = run_command(
        'fit "n ~ poisson(m + 0*t)" counts.csv --derive "wait = 1/m" --out n.gajax'
    )
    assert "wait" in stdout
    fit = gajax.load("n.gajax")
    assert (fit.params["m"], fit.stderr["m"]) == pytest.approx((4, 0.5**0.5), rel=1e-4)
    run_command("simulate n.gajax counts.csv --interval confidence --out band.csv")
    band = pd.read_csv("band.csv")
    assert (band["n_upper"] - band["n_lower"]).to_numpy() == pytest.approx(2.77, rel=0.05)


@pytest.mark.parametrize(("flags", "platforms"), [("", "cpu"), (GA, None), ("--device gpu", None)])
def test_default_fit_does_not_initialize_gpu(flags, platforms, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    main(shlex.split(f"fit y=a*u missing.csv {flags}"), is_standalone=True)
    assert os.environ.get("JAX_PLATFORMS") == platforms
