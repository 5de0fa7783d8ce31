package volumes

import (
	"errors"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Capacity returns the room for new volumes with these parameters, which is none where the plugin is missing or
// unhealthy.
func (vs *Volumes) Capacity(parameters map[string]string, access volume.Access) (c volume.Capacity, _ error) {
	o, err := volume.ParseOptions(parameters)
	if err != nil {
		return c, err
	}
	trial, _ := newRecord(volume.Spec{Name: "capacity", Access: access}, o, nil, state.Meta{}) // It fails only with a source.
	plugin, err := vs.backings.PluginForNew(vs.work.Context(), o, trial.Plugin)
	if err != nil {
		return c, nil //nolint:nilerr // No room here is the answer; another node may have the plugin.
	}
	var counted []disk.Space
	candidates, _ := vs.disks.Candidates(o.Disk, "") // Another node may have the disk.
	for _, d := range candidates {
		space, err := vs.room.Space(vs.work.Context(), d, watchdog.ShortWait)
		if err != nil {
			continue
		}
		trial.Disk = d.Name
		plan, err := vs.backings.Plan(plugin, &trial, trial.Asked)
		// A scheduler that sees room sends the create, whose refusal then shows the user a bad parameter.
		if err != nil && !errors.Is(err, volume.ErrInvalid) {
			continue
		}
		room := space.AboveReserve()
		if plan.Enforced {
			room = space.Offer(volume.IsThick(plan))
		}
		if c.LargestBytes = max(c.LargestBytes, room); err == nil && !plan.Managed {
			c.LargestBytes = volume.MaxBytes // Only the plugin knows where it keeps its volumes, and what fits there.
		}
		if !slices.ContainsFunc(counted, space.SameFilesystem) {
			counted, c.AvailableBytes = append(counted, space), c.AvailableBytes+room
		}
	}
	return c, nil
}
