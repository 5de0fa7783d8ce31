package recovery

import (
	"fmt"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/pool"
)

// Pool tells how a pool was found.
type Pool struct {
	disk.NamedDir
	State   disk.PoolState
	Problem error // why it is absent
}

func (n *node) pools() (list []Pool) {
	for _, d := range n.disks.All() {
		if d.IsPool() {
			found, problem := d.PoolState()
			list = append(list, Pool{disk.NamedDir{Name: d.Name, Dir: d.Dir}, found, problem})
		}
	}
	return list
}

// unnamedPools returns a note for each pool that is on a disk, but was not given, so that its volumes were not seen.
func (n *node) unnamedPools() (notes []string) {
	for _, d := range n.disks.All() {
		if d.PoolsDir() == "" || d.Usable(watchdog.ShortWait) != nil {
			continue
		}
		for _, p := range pool.Traced(d.Dir) {
			if n.disks.Named(p.Name) == nil && p.HasFile() {
				notes = append(notes, fmt.Sprintf("pool %q in %s was not looked into: if it is still wanted, run this again with its --pool", p.Name, p.File()))
			}
		}
	}
	return notes
}
