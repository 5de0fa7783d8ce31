package metrics

import (
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// A reading is reused for this many times as long as it took, so that scrapes cost at most 1% of a core.
	reuseFactor = 100
	oldest      = time.Minute
	// A scrape waits this long for a new reading, and then gives the last: one hung disk must not hide the rest.
	readingPatience = 2 * time.Second
)

// Node is what the metrics read.
type Node struct {
	List                func(afterID string, limit int) []volume.Volume
	Replaying           func() int
	Health              Health
	Replicas            Replicas
	Homes               func(id string) volume.Homes
	IsRepositoryHealthy func() bool
}

// Health tells how the node's volumes, disks, plugins and state are.
type Health interface {
	OfVolume(id string) ([]volume.Problem, error)
	Usage(id string) (volume.Usage, error)
	Protection(id string) volume.Protection
	Traffic(id string) []volume.Traffic
	Disks() []volume.DiskStatus
	Room() []volume.RoomStatus
	Plugins() []volume.PluginStatus
	OfState() *volume.Problem
}

// reading is how the node was at one time.
type reading struct {
	node     gauges
	volumes  []volumeReading
	replicas []replicaReading
}

// readings keeps the last reading of the node's volumes, disks and plugins. Nothing is read unless scraped.
type readings struct {
	node *Node

	mu      sync.Mutex
	last    *reading
	expires time.Time
	running chan struct{} // closed when the running reading ends
}

func (r *readings) current() *reading {
	r.mu.Lock()
	if r.running == nil && !time.Now().Before(r.expires) {
		r.running = make(chan struct{})
		go r.renew()
	}
	running := r.running
	r.mu.Unlock()
	if running != nil {
		select {
		case <-running:
		case <-time.After(readingPatience):
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.last == nil {
		var none gauges
		none.addTimestamp().set(0, nil)
		return &reading{node: none}
	}
	return r.last
}

func (g *gauges) addTimestamp() gauge {
	return g.add("reading_timestamp_seconds", "When volumes, disks and plugins were last read; 0 if never.")
}

func (r *readings) renew() {
	began := time.Now()
	var all gauges
	all.addTimestamp().set(began.Unix(), nil)
	all.add("replay_pending_volumes", "Volumes that have yet to be restored since the start.").set(int64(r.node.Replaying()), nil)
	all.add("state_healthy", "1 if changes can be recorded in the state file.").setBool(r.node.Health.OfState() == nil, nil)
	all.add("backup_repository_healthy", "0 if the repository for backups has a problem, and otherwise 1.").setBool(r.node.IsRepositoryHealthy(), nil)
	all.readDisks(r.node.Health.Disks())
	all.readRoom(r.node.Health.Room())
	volumes := readVolumes(r.node)
	all.readPlugins(r.node.Health.Plugins(), volumes)
	replicas := readReplicas(r.node)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.last, r.expires = &reading{all.filled(), volumes, replicas}, time.Now().Add(min(reuseFactor*time.Since(began), oldest))
	close(r.running)
	r.running = nil
}

// distinct keeps one problem for each reason, since a series may appear only once.
func distinct(problems []volume.Problem) (kept []volume.Problem) {
	for _, problem := range problems {
		if !slices.ContainsFunc(kept, func(p volume.Problem) bool { return p.Reason == problem.Reason }) {
			kept = append(kept, problem)
		}
	}
	return kept
}

func (g *gauges) readDisks(disks []volume.DiskStatus) {
	var (
		size      = g.add("disk_size_bytes", "The size of a disk's filesystem.")
		free      = g.add("disk_free_bytes", "Bytes free on a disk.")
		reserved  = g.add("disk_reserved_bytes", "Bytes promised to enforced volumes and snapshots.")
		available = g.add("disk_available_bytes", "Bytes that can still be promised.")
		problem   = g.add("disk_problem", "1 for each problem that a disk has.")
	)
	for _, disk := range disks {
		which := labels("disk", disk.Name)
		size.set(disk.TotalBytes, which)
		free.set(disk.FreeBytes, which)
		reserved.set(disk.ReservedBytes, which)
		available.set(disk.AvailableBytes, which)
		for _, p := range distinct(disk.Problems) {
			problem.set(1, labels("disk", disk.Name, "reason", string(p.Reason)))
		}
	}
}

func (g *gauges) readRoom(disks []volume.RoomStatus) {
	deleted := g.add("deleted_volumes", "Deleted volumes that are kept for an undelete.")
	givenUp := g.addCounter("given_up_total", "Scheduled snapshots that were given up for the room of the next.")
	for _, d := range disks {
		deleted.set(int64(d.DeletedVolumes), labels("disk", d.Disk))
		givenUp.set(d.SnapshotsGivenUp, labels("disk", d.Disk, "kind", "snapshot"))
	}
}

func (g *gauges) readPlugins(plugins []volume.PluginStatus, volumes []volumeReading) {
	byPlugin := map[string]int64{}
	for _, v := range volumes {
		byPlugin[v.plugin]++
	}
	healthy := g.add("plugin_healthy", "1 if a plugin's last fingerprint succeeded.")
	count := g.add("plugin_volumes", "How many volumes a plugin has.")
	for _, plugin := range plugins {
		which := labels("plugin", plugin.Name)
		healthy.setBool(plugin.Err == nil, which)
		count.set(byPlugin[plugin.Name], which)
	}
}
