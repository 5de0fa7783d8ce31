package metrics

import (
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
)

const (
	// A reading is reused for this many times as long as it took, so that scrapes cost at most 1% of a core.
	reuseFactor = 100
	oldest      = time.Minute
	// A scrape waits this long for a new reading, and then gives the last: one hung disk must not hide the rest.
	readingPatience = 2 * time.Second
)

// Volumes is what the metrics need of the volume manager.
type Volumes interface {
	List(afterID string, limit int) []hostvol.Volume
	Usage(id string) (hostvol.Usage, error)
	Health(id string) ([]hostvol.Problem, error)
	Disks() []hostvol.DiskStatus
	Plugins() []hostvol.PluginStatus
	Replaying() int
}

// stateKeeper is a Volumes that has a state file to tell of.
type stateKeeper interface {
	StateProblem() *hostvol.Problem
}

var _ stateKeeper = (*hostvol.Manager)(nil)

// readings keeps the last reading of the node's volumes, disks and plugins. Nothing is read unless scraped.
type readings struct {
	volumes Volumes

	mu      sync.Mutex
	last    gauges
	expires time.Time
	reading chan struct{} // closed when the running reading ends
}

func (r *readings) current() gauges {
	r.mu.Lock()
	if r.reading == nil && !time.Now().Before(r.expires) {
		r.reading = make(chan struct{})
		go r.renew()
	}
	reading := r.reading
	r.mu.Unlock()
	if reading != nil {
		select {
		case <-reading:
		case <-time.After(readingPatience):
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.last == nil {
		var none gauges
		none.addTimestamp().set(0, nil)
		return none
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
	all.add("replay_pending_volumes", "Volumes that have yet to be restored since the start.").set(int64(r.volumes.Replaying()), nil)
	if keeper, ok := r.volumes.(stateKeeper); ok {
		all.add("state_healthy", "1 if changes can be recorded in the state file.").setBool(keeper.StateProblem() == nil, nil)
	}
	all.readDisks(r.volumes.Disks())
	all.readPlugins(r.volumes.Plugins(), all.readVolumes(r.volumes))

	r.mu.Lock()
	defer r.mu.Unlock()
	r.last, r.expires = all.filled(), time.Now().Add(min(reuseFactor*time.Since(began), oldest))
	close(r.reading)
	r.reading = nil
}

// readVolumes also returns how many volumes each plugin has.
func (g *gauges) readVolumes(volumes Volumes) map[string]int64 {
	var (
		size       = g.add("volume_size_bytes", "A volume's size, enforced or not.")
		used       = g.add("volume_used_bytes", "Bytes taken in a volume.")
		available  = g.add("volume_available_bytes", "Bytes left in a volume whose size is enforced.")
		usedInodes = g.add("volume_used_inodes", "Inodes taken in a volume.")
		freeInodes = g.add("volume_available_inodes", "Inodes left in a volume whose size is enforced.")
		healthy    = g.add("volume_healthy", "1 if a volume has no problem.")
		claim      = g.add("volume_claim_info", "1 for a volume that was made for a Kubernetes claim.")
		trouble    = g.add("volume_problem", "1 for each problem that a volume has.")
	)
	byPlugin := map[string]int64{}
	for _, volume := range volumes.List("", 0) {
		problems, err := volumes.Health(volume.ID)
		if err != nil {
			continue // deleted meanwhile
		}
		byPlugin[volume.Plugin]++
		which := labels("id", volume.ID, "name", volume.Name, "plugin", volume.Plugin)
		size.set(volume.Bytes, which)
		// Prometheus gives each series of a pod the label "namespace" for the pod's own.
		if namespace, name, isClaimed := strings.Cut(volume.Claim, "/"); isClaimed {
			claim.set(1, slices.Concat(which, labels("claim_namespace", namespace, "claim", name)))
		}
		healthy.setBool(len(problems) == 0, which)
		for _, p := range distinct(problems) {
			trouble.set(1, slices.Concat(which, labels("reason", string(p.Reason), "unusable", strconv.FormatBool(p.Unusable))))
		}
		usage, err := volumes.Usage(volume.ID)
		if err != nil || usage.UsedBytes+usage.AvailableBytes == 0 {
			continue // Raw block, and an image that is not mounted, tell only their size.
		}
		used.set(usage.UsedBytes, which)
		if usage.UsedInodes > 0 {
			usedInodes.set(usage.UsedInodes, which)
		}
		if volume.Enforced {
			available.set(usage.AvailableBytes, which)
		}
		if volume.Enforced && usage.TotalInodes > 0 {
			freeInodes.set(usage.AvailableInodes, which)
		}
	}
	return byPlugin
}

// distinct keeps one problem for each reason, since a series may appear only once.
func distinct(problems []hostvol.Problem) (kept []hostvol.Problem) {
	for _, problem := range problems {
		if !slices.ContainsFunc(kept, func(p hostvol.Problem) bool { return p.Reason == problem.Reason }) {
			kept = append(kept, problem)
		}
	}
	return kept
}

func (g *gauges) readDisks(disks []hostvol.DiskStatus) {
	var (
		size      = g.add("disk_size_bytes", "The size of a disk's filesystem.")
		free      = g.add("disk_free_bytes", "Bytes free on a disk.")
		reserved  = g.add("disk_reserved_bytes", "Bytes promised to enforced volumes and snapshots.")
		available = g.add("disk_available_bytes", "Bytes that can still be promised.")
		trouble   = g.add("disk_problem", "1 for each problem that a disk has.")
	)
	for _, disk := range disks {
		which := labels("disk", disk.Name)
		size.set(disk.TotalBytes, which)
		free.set(disk.FreeBytes, which)
		reserved.set(disk.ReservedBytes, which)
		available.set(disk.AvailableBytes, which)
		for _, p := range distinct(disk.Problems) {
			trouble.set(1, labels("disk", disk.Name, "reason", string(p.Reason)))
		}
	}
}

func (g *gauges) readPlugins(plugins []hostvol.PluginStatus, volumes map[string]int64) {
	healthy := g.add("plugin_healthy", "1 if a plugin's last fingerprint succeeded.")
	count := g.add("plugin_volumes", "How many volumes a plugin has.")
	for _, plugin := range plugins {
		which := labels("plugin", plugin.Name)
		healthy.setBool(plugin.Err == nil, which)
		count.set(volumes[plugin.Name], which)
	}
}
