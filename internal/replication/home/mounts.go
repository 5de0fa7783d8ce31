package home

import (
	"context"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Mounts tells what is mounted on this node, in any role.
type Mounts struct {
	backings *backing.Node
	attacher volume.Attacher
	records  *Records
}

// MountsOf returns where a volume is staged or published here.
func (m *Mounts) MountsOf(id string) []string {
	local, _, _ := ident.Split(id)
	return m.attacher.Mounts(local)
}

// CheckUnmounted returns volume.ErrInUse if a volume is staged or published here.
func (m *Mounts) CheckUnmounted(id string) error {
	if mounts := m.MountsOf(id); len(mounts) > 0 {
		return volume.InUseAt(mounts[0])
	}
	return nil
}

// IsMounted reports whether a volume is staged or published here.
func (m *Mounts) IsMounted(id string) bool { return m.CheckUnmounted(id) != nil }

// targets returns where a volume is staged, and where it is published.
func (m *Mounts) targets(local string) (stages, publishes []string) {
	stages = m.attacher.Stages(local)
	return stages, slices.DeleteFunc(slices.Clone(m.attacher.Mounts(local)), func(target string) bool { return slices.Contains(stages, target) })
}

// IsPublished reports whether a workload has a volume here.
func (m *Mounts) IsPublished(id string) bool {
	local, _, _ := ident.Split(id)
	_, publishes := m.targets(local)
	return len(publishes) > 0
}

// Unstage takes off the stages of a volume that has no publish, for an orchestrator that will not get to it.
func (m *Mounts) Unstage(ctx context.Context, id string) error {
	return m.records.locked(ctx, id, func(ctx context.Context, v *live.Volume) error {
		rec := v.Record()
		stages, publishes := m.targets(rec.ID)
		if len(publishes) > 0 {
			return volume.InUseAt(publishes[0])
		}
		for _, stage := range stages {
			if err := m.attacher.Unmount(ctx, m.backings.StorageToUnmount(rec), volume.Target{Path: stage, Staging: true}); err != nil {
				return err
			}
		}
		return nil
	})
}

// IsHeld reports whether a volume's writes are held or refused here.
func (m *Mounts) IsHeld(id string) bool {
	local, _, _ := ident.Split(id)
	return m.attacher.Freezer().IsHeld(local)
}

// HoldWrites makes a mounted volume's writes wait. Like the two below, it waits for no other work on the volume.
func (m *Mounts) HoldWrites(ctx context.Context, id string) error {
	return m.onStorage(ctx, id, m.attacher.Freezer().HoldWrites)
}

// RefuseWrites makes a mounted volume's writes fail.
func (m *Mounts) RefuseWrites(ctx context.Context, id string) error {
	return m.onStorage(ctx, id, m.attacher.Freezer().RefuseWrites)
}

// AllowWrites ends HoldWrites.
func (m *Mounts) AllowWrites(ctx context.Context, id string) error {
	return m.onStorage(ctx, id, m.attacher.Freezer().AllowWrites)
}

func (m *Mounts) onStorage(ctx context.Context, id string, fn func(context.Context, volume.Storage) error) error {
	if rec := m.records.Record(id); rec != nil {
		return fn(ctx, m.backings.StorageToUnmount(rec))
	}
	return nil
}
