package attach

import (
	"cmp"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// device returns the number of the block device that a mount shows, or that its filesystem is on.
func (s pathInfo) device() uint64 { return cmp.Or(s.blockDevice, s.Device) }

// trafficBefore returns what a device had counted when a volume's first target on it was mounted, which may be now.
func (a *Attacher) trafficBefore(n *mountEntry, root pathInfo) filesystem.Traffic {
	for _, other := range a.table.of(n.Volume) {
		if seen, onTop := other.top(); onTop && seen.device() == root.device() {
			return other.TrafficBefore
		}
	}
	counted, _ := filesystem.TrafficOf(root.device()) // A filesystem in memory has no device.
	return counted
}

// Traffic returns what each of the devices under a volume's targets has counted since it was mounted.
func (a *Attacher) Traffic(id string) (all []volume.Traffic) {
	for _, n := range a.table.of(id) {
		seen, onTop := n.top()
		if !onTop {
			continue
		}
		name, err := filesystem.DeviceName(seen.device())
		if err != nil || slices.ContainsFunc(all, func(t volume.Traffic) bool { return t.Device == name }) {
			continue
		}
		if now, err := filesystem.TrafficOf(seen.device()); err == nil {
			t := now.Since(n.TrafficBefore)
			all = append(all, volume.Traffic{Device: name, Reads: t.Reads, ReadBytes: t.ReadBytes, Writes: t.Writes, WrittenBytes: t.WrittenBytes})
		}
	}
	return all
}
