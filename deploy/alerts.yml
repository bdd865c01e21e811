# Prometheus rules. Every node of a job reports on it, so they take the most of each.
groups:
  - name: ptcd
    rules:
      - alert: PtcdStateUnprotected
        # The second half: there are copies, but of a step that training has long left behind.
        expr: |
          max by (training_job) (ptcd_job_protected_step) < 0
          or max by (training_job) (ptcd_job_protected_step)
             < max by (training_job) (ptcd_job_latest_step offset 10m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Losing a node would cost {{ $labels.training_job }} training. See `ptcctl job show`.
      - alert: PtcdRescaleStuck
        expr: |
          max by (training_job) (ptcd_job_rescaling) == 1
          unless max by (training_job) (changes(ptcd_job_rescales_total[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A rescale of {{ $labels.training_job }} has run for 10 minutes. See `ptcctl status`.
      - alert: PtcdDurableFolderFailing
        expr: max by (training_job) (ptcd_job_durable_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Snapshots of {{ $labels.training_job }} do not reach its durable folder.
      - alert: PtcdNodeDead
        expr: max by (training_job) (ptcd_job_dead_nodes) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A node of {{ $labels.training_job }} is dead.
      - alert: PtcdCatalogUnreachable
        expr: ptcd_catalog_reachable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the catalog, so no snapshot commits."
