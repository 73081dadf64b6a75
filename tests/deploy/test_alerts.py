"""promtool runs the alert rules on made-up series, with one sample a minute."""

import json
import re
import subprocess

from support.paths import ROOT, tool

RULES = ROOT / "deploy/chart/files/alerts.yaml"
HEALTHY = {
    'longleaf_groups{state="ready"}': "2x60",
    'longleaf_groups{state="refused"}': "0x60",
    "longleaf_group_ready{}": "1x60",
    "up{}": "1x60",
    "longleaf_group_formations_total{}": "1x30 2x30",
    "longleaf_request_success_total{}": "0+600x60",
    'longleaf_request_errors_total{code="UNAVAILABLE"}': "0+1x60",
    'longleaf_request_errors_total{code="INVALID_ARGUMENT"}': "0+600x60",
    'longleaf_request_errors_total{code="RESOURCE_EXHAUSTED"}': "0+1x60",
    'longleaf_request_queue_time_seconds_bucket{le="10"}': "0+570x60",
    'longleaf_request_queue_time_seconds_bucket{le="25"}': "0+600x60",
    'longleaf_request_queue_time_seconds_bucket{le="+Inf"}': "0+600x60",
    "longleaf_num_preemptions_total{}": "0+1x60",
    "longleaf_kv_fetch_hits_total{}": "0+900x60",
    "longleaf_kv_fetch_misses_total{}": "0+100x60",
}
# One series that differs from the healthy ones, and the only alert that then fires at the hour.
CASES = [
    ('longleaf_groups{state="ready"}', "2x50 0x10", "LongleafNotServing"),
    ('longleaf_groups{state="ready"}', "2x50 stale", "LongleafNotServing"),
    ('longleaf_groups{state="ready"}', "2x59 0", None),
    ('longleaf_groups{state="refused"}', "1x60", "LongleafGroupRefused"),
    ('longleaf_groups{state="refused"}', "0x50 1x10", None),
    ("longleaf_group_ready{}", "1x30 0x30", "LongleafGroupDown"),
    ("longleaf_group_ready{}", "1x50 0x10", None),
    ("up{}", "1x30 0x30", "LongleafGroupDown"),
    ("longleaf_group_formations_total{}", "1x40 2 3 4 5 6x16", "LongleafGroupUnstable"),
    ('longleaf_request_errors_total{code="UNAVAILABLE"}', "0+30x60", "LongleafRequestsFailing"),
    ("longleaf_request_success_total{}", "7x60", "LongleafRequestsFailing"),
    ('longleaf_request_errors_total{code="RESOURCE_EXHAUSTED"}', "0+60x60", "LongleafOverloaded"),
    ('longleaf_request_queue_time_seconds_bucket{le="10"}', "0+300x60", "LongleafQueueSlow"),
    ("longleaf_num_preemptions_total{}", "0+60x60", "LongleafPreempting"),
    ("longleaf_kv_fetch_misses_total{}", "0+1000x60", "LongleafFetchMisses"),
]


def case(series, values, alert):
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    return {
        "name": f"{series} {values}",
        "interval": "1m",
        "input_series": [
            {"series": name.replace("{", '{job="longleaf",instance="a",'), "values": samples}
            for name, samples in (HEALTHY | {series: values}).items()
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "60m",
                "exp_samples": firing,
            }
        ],
    }


def test_each_alert_fires_for_its_own_fault_alone(tmp_path):
    suite = {"rule_files": [str(RULES)], "tests": [case(*each) for each in CASES]}
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    line = [tool("promtool"), "test", "rules", tmp_path / "suite.json"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_has_a_case_and_says_what_to_do():
    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    assert set(alerts) == {alert for _, _, alert in CASES if alert}
    assert len(re.findall(r"^ +action: \w", RULES.read_text(), re.MULTILINE)) == len(alerts)
