"""What a job on Google Cloud Dataflow needs. It is checked first, since a job that starts is paid for."""

from importlib import metadata

from bertscale import storage
from bertscale.config.corpus import ShardConfig
from bertscale.errors import UserError

_WAYS_TO_SHIP_CODE = {
    "--sdk_container_image",
    "--worker_harness_container_image",
    "--extra_package",
    "--extra_packages",
    "--requirements_file",
    "--setup_file",
}


def check_job(config: ShardConfig, options: dict[str, str]) -> None:
    """Refuse a job that Dataflow would reject, or would start and then fail."""
    locations = [("input", location) for location in config.input]
    locations += [("output", config.output), ("scratch", config.scratch or config.output)]
    for setting, location in locations:
        if not storage.is_remote(location):
            raise UserError(f"Dataflow's workers cannot reach {setting}={location} on this machine. Put it on gs://.")
    if not options.get("--project"):
        raise UserError("--runner=DataflowRunner needs --project=ID, the Google Cloud project that runs the job.")
    if not options.keys() & _WAYS_TO_SHIP_CODE:
        raise UserError(
            "Dataflow's workers would not have bertscale. "
            "Build pipelines/Dockerfile, and add --sdk_container_image=IMAGE --sdk_location=container."
        )
    try:
        metadata.version("google-cloud-dataflow-client")
    except metadata.PackageNotFoundError as error:
        raise UserError("--runner=DataflowRunner needs Google's clients: pip install 'apache-beam[gcp]'") from error


def describe_job(job_id: str, project: str, region: str) -> str:
    """Say where to watch a job, and how to end it if this command is killed before it can."""
    return (
        f"Dataflow runs job {job_id}: https://console.cloud.google.com/dataflow/jobs/{region}/{job_id}?project={project}\n"
        f"Ctrl-C cancels it, and so does: gcloud dataflow jobs cancel {job_id} --project={project} --region={region}"
    )
