# From this directory, with PREFECT_API_URL set:
#   python make_data.py
#   prefect work-pool create fsengine --type process
#   prefect --no-prompt deploy --all
#   prefect worker start --pool fsengine --limit 1
name: fsengine-examples

build:
  # Creates the recovery automations, and returns this directory's absolute path as `folder`.
  - fsengine_flows.recovery.set_up_recovery:
      id: recovery

pull: []  # the flow comes from the installed package

definitions:
  selection: &selection
    entrypoint: fsengine_flows.selection.selection_flow
    tags: [fsengine]  # the automations act on this tag
    enforce_parameter_schema: false  # the flow validates the spec, and names the cause
    work_pool:
      name: fsengine
      job_variables:
        working_dir: "{{ recovery.folder }}"  # the default is a temporary directory

deployments:
  - <<: *selection
    name: churn-weekly
    parameters:
      spec: specs/churn.yaml
    schedules:
      - cron: "0 6 * * 1"

  - <<: *selection
    name: surface-annealing
    parameters:
      spec: specs/surface.yaml
