//go:build e2e

package bench

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"
	bolt "go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

var endpoint = flag.String("endpoint", "", "a running CSI driver to measure against the floor, whose data is on the disk of $TMPDIR")

// floor is the least that a durable create can cost: one synced mkdir and one bbolt commit, serially.
func floor(b *testing.B) side {
	return func() float64 {
		dir := sandbox.Dir(b)
		db, err := bolt.Open(filepath.Join(dir, "floor.db"), 0o600, nil)
		rig.Check(b, err)
		defer func() { _ = db.Close() }()
		unix.Sync()
		return rate(b, 1, 300, func(int) error {
			id := uuid.NewString()
			return errors.Join(os.Mkdir(filepath.Join(dir, id), 0o700), durable.Sync(dir), db.Update(func(tx *bolt.Tx) error {
				bucket, err := tx.CreateBucketIfNotExists([]byte("volumes"))
				if err != nil {
					return err
				}
				return bucket.Put([]byte(id), []byte(id))
			}))
		})
	}
}

type workload struct {
	name string
	run  func(*client) side
}

var workloads = []workload{
	{"Serial creates", func(c *client) side { return c.creates(1, 300) }},
	{"Creates from 32 clients", func(c *client) side { return c.creates(32, 1500) }},
	{"Life cycles from 8 clients", func(c *client) side { return c.lifeCycles(8, 300) }},
}

func BenchmarkAgainstTheFloor(b *testing.B) {
	var c *client
	if *endpoint != "" {
		c = dial(b, *endpoint)
	} else {
		_, c = start(b)
	}
	// Neither side removes anything between its rounds: ext4 is slow to pass over inodes freed just now.
	c.keeps = true
	defer c.deleteMade()
	for _, w := range workloads {
		compare(w.name+", against the floor", "a second", w.run(c), floor(b))
	}
}

func BenchmarkCrowdedNode(b *testing.B) {
	const volumes, mounted = 10_000, 500 // Each is staged and published.
	emptyDriver, empty := start(b)
	crowdedDriver, crowded := start(b)
	emptyDriver.AwaitReplay()
	fmt.Printf("%-58s %6.1f MiB\n", "Resident memory, idle", residentMiB(b, emptyDriver))
	rate(b, 32, volumes, func(i int) error {
		id, err := crowded.create()
		if err == nil && i < mounted {
			_, err = crowded.mount(id)
		}
		return err
	})
	fmt.Printf("%-58s %6.1f MiB\n", "Resident memory, with 10,000 volumes just made", residentMiB(b, crowdedDriver))
	for _, w := range workloads {
		compare(w.name+", crowded against empty", "a second", w.run(crowded), w.run(empty))
	}
	compare("Time to ready, 10,000 volumes against none", "ms", restart(b, crowdedDriver), restart(b, emptyDriver))
	fmt.Printf("%-58s %6.1f MiB\n", "Resident memory, with 10,000 volumes replayed", residentMiB(b, crowdedDriver))
}

func restart(b *testing.B, d *rig.Driver) side {
	return func() float64 {
		d.Kill()
		d.Wrapper = nil
		rig.Check(b, os.Remove(filepath.Join(d.Dir, "log"))) // The rig would spend time reading it.
		defer d.AwaitReplay()
		return milliseconds(func() { d.Start() })
	}
}

func residentMiB(b *testing.B, d *rig.Driver) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.PID()))
	rig.Check(b, err)
	kibibytes, err := strconv.ParseFloat(string(regexp.MustCompile(`VmRSS:\s*(\d+)`).FindSubmatch(status)[1]), 64)
	rig.Check(b, err)
	return kibibytes / 1024
}

// leastPlugin does as little as a plugin can, so the driver's share is as large as it can be.
const leastPlugin = `#!/bin/sh
dir=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID
case $1 in
fingerprint) echo '{"version":"1.0.0"}' ;;
create) mkdir -p "$dir" && echo "{\"path\":\"$dir\"}" ;;
delete) rm -rf "$DHV_CREATED_PATH" ;;
esac
`

func BenchmarkExecutable(b *testing.B) {
	const count = 100
	d, c := start(b)
	d.Example("tmpfs")
	d.Plugin("one-mkdir", leastPlugin)
	for _, plugin := range []string{"tmpfs", "one-mkdir"} {
		c.params = rig.Params{"plugin": plugin}
		compare("Creates through the plugin "+plugin+", against running it bare", "a second", c.creates(1, count), func() float64 {
			dir := sandbox.Dir(b)
			defer sandbox.Release(dir)
			unix.Sync()
			return rate(b, 1, count, func(int) error {
				cmd := exec.Command(filepath.Join(d.PluginDir, plugin), "create")
				cmd.Env = []string{
					"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "DHV_OPERATION=create", "DHV_PARAMETERS={}",
					"DHV_VOLUMES_DIR=" + dir, "DHV_VOLUME_ID=" + uuid.NewString(), "DHV_CAPACITY_MIN_BYTES=1048576", "DHV_CAPACITY_MAX_BYTES=1048576",
				}
				_, err := cmd.Output()
				return err
			})
		})
	}
}

func BenchmarkForwarded(b *testing.B) {
	fleet := rig.NewFleet(b)
	nodes := []*rig.Node{fleet.Prepare("n1"), fleet.Prepare("n2")}
	var clients []*client
	for _, n := range nodes {
		n.Peers = strings.Join(rig.Addresses(nodes...), ",")
		c := dial(b, "unix://"+n.Start().Socket)
		c.topology = &csi.TopologyRequirement{Requisite: rig.Topologies("n1")}
		clients = append(clients, c)
	}
	compare("Serial creates, forwarded to a peer against local", "a second", clients[1].creates(1, 300), clients[0].creates(1, 300))
}
