#!/bin/bash
# The Kubernetes suite. Usage: kubernetes.sh BERTH
set -euo pipefail
berth_binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
scripts/install-packages.sh sqlite3:sqlite3
. tests/e2e/install.sh
. tests/e2e/scenarios.sh
. tests/e2e/snapshots.sh

scenario a_stateful_set_gets_volumes_on_both_nodes
scenario block_ephemeral_fs_group_and_read_write_once_pod_work
scenario a_class_change_changes_the_iops_inside_the_running_pod
scenario an_infeasible_class_shows_and_can_be_taken_back
scenario expansion_is_online_and_recovers_from_an_infeasible_size
scenario a_claim_too_large_for_one_node_lands_on_the_other
scenario kills_and_an_upgrade_disturb_no_writer
scenario a_reinstall_finds_the_data
scenario a_busy_database_is_restored_and_cloned_on_the_other_node
scenario a_claim_whose_size_was_rounded_up_is_restored_at_that_size
scenario a_snapshot_that_does_not_fit_can_be_deleted
scenario a_group_snapshot_keeps_the_order_of_two_claims
[ -n "${KUBECONFIG:-}" ] || scenario a_backup_tool_lists_changed_blocks_through_the_sidecar
scenario a_claim_deleted_by_mistake_is_undeleted
scenario a_leak_is_swept
scenario node_groups_get_their_own_pools
scenario deleting_everything_leaves_nothing
