/* What has changed between two snapshots, of one program or of two builds. */
#pragma once

#include "snapshot/snapshot.h"

/** Takes @child, and adds its sites and its totals to those of @snap. */
void snapshot_absorb(struct snapshot *snap, struct snapshot *child);
/**
 * Takes both, and returns a snapshot whose counters and totals are signed differences. Sites whose stacks have
 * the same functions are one; each has its old live bytes in @first_live_bytes.
 */
struct snapshot *snapshot_diff(struct snapshot *older, struct snapshot *newer);
