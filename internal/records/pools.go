package records

import (
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// VetPools plans the pools, as part of the vet of Open. They get only room that no record holds, of which the
// tables have not yet told the disks.
func VetPools(disks *disk.Set, contents state.Contents) error {
	if err := disks.VetPools(contents); err != nil {
		return err
	}
	reserved := map[string]int64{}
	for _, rec := range contents.Volumes {
		reserved[rec.Disk] += Volumes.summarise(rec).reserves
	}
	for _, rec := range contents.Snapshots {
		reserved[rec.Disk] += Snapshots.summarise(rec).reserves
	}
	for name, bytes := range reserved {
		disks.Account(name, bytes)
		defer disks.Account(name, -bytes)
	}
	disks.GrantPools()
	return nil
}
