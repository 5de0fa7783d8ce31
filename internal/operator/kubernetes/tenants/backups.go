package tenants

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/restorable"
)

// A list makes a node run restic over the whole repository, so it is made seldom, and the more so the larger that is.
const (
	listDebounce   = 5 * time.Second
	pausePerBackup = 10 * time.Millisecond
	listInterval   = 30 * time.Minute // for backups that were removed, or made by another cluster
)

// backups is the last list of the repository that has succeeded.
type backups struct {
	mu        sync.Mutex
	byVolume  map[string][]restorable.Source // nil before the first list
	volumesOf map[string][]string            // the IDs of the volumes that the driver has recorded for a claim
	last      map[string]int64               // each volume's LastBackup
	tried     bool                           // a node has been asked
	notBefore time.Time
	node      string // that has answered last; only listBackups uses it
}

// of returns a volume's backups. It reports false if the repository has not been read.
func (b *backups) of(volumeID string) ([]restorable.Source, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.byVolume[volumeID], b.byVolume != nil
}

// ofClaim returns the backups of all volumes that were made for claims of one name.
func (b *backups) ofClaim(key string) (all []restorable.Source) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range b.volumesOf[key] {
		all = append(all, b.byVolume[id]...)
	}
	return slices.DeleteFunc(all, func(s restorable.Source) bool { return s.Claim != key })
}

func (b *backups) claimOf(volumeID string) string {
	if all, _ := b.of(volumeID); len(all) > 0 {
		return all[len(all)-1].Claim
	}
	return ""
}

// noteLast reports whether the news of a volume, which may be nil, calls for another list, and after what delay.
func (b *backups) noteLast(id string, v *adminpb.Volume) (time.Duration, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	last := v.GetProtection().GetLastBackup()
	isDue := !b.tried || last != 0 && last != b.last[id]
	if last == 0 {
		delete(b.last, id)
	} else {
		b.last[id] = last
	}
	return max(listDebounce, time.Until(b.notBefore)), isDue
}

// listBackups asks the node that answered last, and then up to two others.
func (c *controller) listBackups(ctx context.Context, _ string) (_ time.Duration, failure error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	b := &c.backups
	var nodes []string
	candidates := []string{b.node}
	for _, v := range c.Drivers.Volumes() {
		candidates = append(candidates, homes.Primary(v))
	}
	for _, node := range candidates {
		if len(nodes) < 3 && node != "" && !slices.Contains(nodes, node) && c.Drivers.Answers(node) {
			nodes = append(nodes, node)
		}
	}
	if len(nodes) == 0 {
		return time.Minute, nil
	}
	for _, node := range nodes {
		began := time.Now()
		all, err := restorable.Backups(ctx, c.Drivers.Admin(node), &adminpb.ListBackupsRequest{Node: node})
		b.mu.Lock()
		b.tried, b.notBefore = true, time.Now().Add(max(10*time.Since(began), time.Duration(len(all))*pausePerBackup))
		if err == nil {
			b.node, b.byVolume, b.volumesOf = node, map[string][]restorable.Source{}, map[string][]string{}
			for _, s := range all {
				b.byVolume[s.VolumeID] = append(b.byVolume[s.VolumeID], s)
				if !slices.Contains(b.volumesOf[s.Claim], s.VolumeID) {
					b.volumesOf[s.Claim] = append(b.volumesOf[s.Claim], s.VolumeID)
				}
			}
		}
		b.mu.Unlock()
		if err == nil {
			c.reviewAll()
			return listInterval, nil
		} else if !restorable.IsNoRepository(err) {
			failure = err
		}
	}
	if failure == nil {
		return time.Minute, nil // Without a repository the question costs nothing, and one may be added.
	}
	return 0, failure
}
