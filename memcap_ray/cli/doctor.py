"""`memcap doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from memcap_ray.cli.options import AsJson, print_json


def doctor(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Datasets, folders or URIs that jobs will use. Default: this folder."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the GPUs, the CPU, FAISS, Java, the cluster, and every node's storage. Exits with 1 on a problem."""
    from memcap_ray.cluster.doctor import diagnose

    findings = []
    for finding in diagnose(paths or ["."]):
        findings.append(finding)
        if not as_json:
            fix = f"\n{'':9}Fix: {finding.fix}" if finding.fix else ""
            typer.echo(f"{'PROBLEM' if finding.fix else 'ok':9}{finding.check}: {finding.detail}{fix}")
    if as_json:
        print_json([{**asdict(finding), "ok": not finding.fix} for finding in findings])
    if any(finding.fix for finding in findings):
        raise typer.Exit(1)
