//go:build e2e

package bench

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// BenchmarkUndoIdleNode measures a node whose only work is 1,000 hourly schedules of mounted images.
//
// In the long run those take and prune a snapshot every 3.6 s, but none falls due in the hour of its volume's creation.
// So five more volumes, each with a period of 18 s, take snapshots at that rate in their stead.
func BenchmarkUndoIdleNode(b *testing.B) {
	const hourly, standIns = 1000, 5
	const period = time.Hour * standIns / hourly
	const length = 4 * period // longer than any timer of an idle driver's
	p := startPool(b, "12GiB")
	devicesBefore, err := filepath.Glob("/dev/loop*")
	rig.Check(b, err)
	volumes := make([]rig.Volume, hourly+standIns)
	rate(b, 8, len(volumes), func(i int) (err error) {
		schedule := "hourly=1"
		if i >= hourly {
			schedule = period.String() + "=1"
		}
		volumes[i], err = p.TryCreate(rig.Spec{Name: fmt.Sprint("v", i), Bytes: 8 * rig.MiB, Params: rig.Params{
			"plugin": "image", "disk": "fast", "thin": "true", "snapshot-schedule": schedule,
		}})
		if err != nil {
			return err
		}
		return errors.Join(volumes[i].Stage(), volumes[i].Publish(volumes[i].Target(), false))
	})
	defer removeLoops(b, slices.DeleteFunc(sandbox.Loops(p.dir), func(device string) bool { return slices.Contains(devicesBefore, device) }))
	defer rate(b, 8, len(volumes), func(i int) error { return errors.Join(volumes[i].Unpublish(volumes[i].Target()), volumes[i].Unstage()) })
	snapshots := filepath.Join(p.dir, "snapshots")
	sandbox.Await(b, "each volume has its first snapshot", func() bool {
		entries, err := os.ReadDir(snapshots)
		rig.Check(b, err)
		return len(entries) >= len(volumes)
	})
	unix.Sync()

	taken := countCreations(b, snapshots)
	driver, machine := driverTime(b, p.Driver), machineTime(b)
	time.Sleep(length)
	driver, machine = driverTime(b, p.Driver)-driver, machineTime(b)-machine
	fmt.Printf("%-58s %6.2f %% of a core, and the whole machine %.2f %%; %d snapshots in %s, for %d at the hourly rate\n",
		"An idle node with 1,000 hourly schedules", 100*driver.Seconds()/length.Seconds(), 100*machine.Seconds()/length.Seconds(),
		taken(), length, standIns*int(length/period))
}

// removeLoops takes away devices that were made for this run, which the kernel would keep. It refuses one that is in use.
func removeLoops(b *testing.B, devices []string) {
	control, err := os.Open("/dev/loop-control")
	rig.Check(b, err)
	defer func() { _ = control.Close() }()
	rate(b, 32, len(devices), func(i int) error {
		index, err := strconv.Atoi(strings.TrimPrefix(devices[i], "/dev/loop"))
		if err == nil {
			_ = unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, index)
		}
		return err
	})
}

// driverTime returns the processor time of the driver and of the tools that it has run.
func driverTime(b *testing.B, d *rig.Driver) time.Duration {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", d.PID()))
	rig.Check(b, err)
	_, afterName, _ := strings.Cut(string(stat), ") ")
	return sumOfTicks(b, strings.Fields(afterName)[11:15]...) // utime, stime, cutime and cstime
}

// machineTime includes the kernel's threads, which do a part of a snapshot's work, and all else that is running.
func machineTime(b *testing.B) time.Duration {
	stat, err := os.ReadFile("/proc/stat")
	rig.Check(b, err)
	f := strings.Fields(string(stat))
	return sumOfTicks(b, f[1], f[2], f[3], f[6], f[7]) // user, nice, system, irq and softirq
}

func sumOfTicks(b *testing.B, fields ...string) (sum time.Duration) {
	for _, field := range fields {
		ticks, err := strconv.Atoi(field)
		rig.Check(b, err)
		sum += time.Duration(ticks) * 10 * time.Millisecond
	}
	return sum
}

// countCreations returns a function that tells, once, how many entries have been made in a directory since.
func countCreations(b *testing.B, dir string) func() int {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	rig.Check(b, err)
	_, err = unix.InotifyAddWatch(fd, dir, unix.IN_CREATE)
	rig.Check(b, err)
	return func() (count int) {
		defer func() { _ = unix.Close(fd) }()
		events := make([]byte, rig.MiB)
		n, err := unix.Read(fd, events)
		rig.Check(b, err)
		for at := 0; at < n; count++ {
			at += unix.SizeofInotifyEvent + int((*unix.InotifyEvent)(unsafe.Pointer(&events[at])).Len)
		}
		return count
	}
}
