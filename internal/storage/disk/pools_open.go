package disk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/pool"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// poolStartTimeout is how long a start waits for its pools. One that takes longer goes on, and is used once it is ready.
const poolStartTimeout = 2 * watchdog.LongWait

// preparePools makes, mounts and grows the pools, each on its own, and adds those that are ready to the known disks.
func (s *Set) preparePools(known []string, log hclog.Logger) []string {
	deadline, cancel := context.WithTimeout(context.Background(), poolStartTimeout)
	defer cancel()
	var awaited []chan struct{}
	for _, d := range s.pools() {
		done := make(chan struct{})
		d.pool.setAbsent(d.pool.hung())
		if !errors.Is(d.pool.plan.Absent, watchdog.ErrHung) {
			awaited = append(awaited, done)
		}
		go func() {
			defer close(done)
			d.pool.prepare(log.With("disk", d.Name))
		}()
	}
	for _, done := range awaited {
		select {
		case <-done:
		case <-deadline.Done():
		}
	}
	for _, d := range s.pools() {
		if absent := d.pool.absent.Load(); absent == nil && !slices.Contains(known, d.Name) {
			known = append(known, d.Name)
		} else if absent != nil && errors.Is(*absent, watchdog.ErrHung) {
			log.Error("a pool is not ready, and the start goes on without it", "disk", d.Name, "error", *absent)
		}
	}
	return known
}

func (p *pooled) prepare(log hclog.Logger) {
	found, plan, err := p.open()
	p.setAbsent(err)
	if err != nil {
		log.Error("a pool is unavailable, and so are its volumes", "error", err)
		return
	}
	// The pool is in use from here on, and stays so if the rest fails.
	if holes := found.Holes(); holes > 0 {
		if err := p.host.Allocate(holes, func() error { return p.Refill(found) }); err != nil {
			log.Error("a pool's file has holes, so it will fail if its disk fills up: make room there, and restart the driver", "error", err)
		}
	}
	problem := p.grow(found, plan.Takes)
	p.sizeProblem.Store(problem)
	if problem != nil {
		log.Error("a pool does not have the size that it was given", "error", problem.Message)
	} else if plan.Takes > 0 {
		p.length.Store(found.Length + plan.Takes)
		log.Info("a pool has grown", "size", pool.Size(p.want.Bytes))
	}
	p.disk.probes.forget()
}

// PoolSizeDiffers is the problem of a pool that works, but has another size than its flag gives.
const PoolSizeDiffers volume.Reason = "PoolSizeDiffers"

// grow brings a mounted pool to its configured size if it can, and otherwise returns why the sizes differ.
func (p *pooled) grow(found pool.Found, takes int64) *volume.Problem {
	var problem *volume.Problem
	has, wants := pool.Size(found.Length), pool.Size(p.want.Bytes)
	switch {
	case found.Length > p.want.Bytes:
		problem = volume.NewImpairment(PoolSizeDiffers, "pool %q keeps its %s, since a pool cannot shrink to %s: give it a size of %[2]s or more", p.Name, has, wants)
	case takes > p.granted:
		takes = 0
		problem = volume.NewImpairment(PoolSizeDiffers, "pool %q keeps its %s, and has not grown to %s: %v", p.Name, has, wants, p.denied)
	}
	// Even without new bytes, this finishes or takes back a growth that was interrupted.
	if err := p.Grow(found, takes); err != nil {
		return volume.NewImpairment(volume.GrowthFailed, "pool %q could not grow to %s (%v): remove the cause, and restart the driver", p.Name, pool.Size(found.Length+takes), err)
	}
	return problem
}

// open makes, mounts and marks a pool as needed, and returns the rest of its plan. It has no timeout and may run long
// after the start, so it examines the pool's file again.
func (p *pooled) open() (found pool.Found, plan pool.Plan, err error) {
	if err := p.host.Marker.check(); err != nil {
		return found, plan, hostAbsent(err)
	}
	found = p.Look()
	if plan, err = p.Decide(found, p.want); err == nil && plan.Make {
		if plan.Takes > p.granted {
			return found, plan, fmt.Errorf("it has not been made, since %w", p.denied)
		}
		if err := p.Make(p.want); err != nil {
			return found, plan, err
		}
		found = p.Look()
		plan, err = p.Decide(found, p.want)
	}
	if err != nil || plan.Absent != nil {
		return found, plan, errors.Join(err, plan.Absent)
	}
	if err := p.Mount(found); err != nil {
		return found, plan, err
	}
	p.length.Store(found.Length)
	return found, plan, p.mark()
}

// mark also marks a pool that is known, since the mount has been seen to show this state's file.
func (p *pooled) mark() error {
	found, err := p.disk.Marker.read()
	switch {
	case err != nil:
	case found == nil:
		err = p.disk.Marker.Write()
		fault.Point("pool.marked")
	case *found != p.disk.Marker.expected:
		return p.wrongMarker(found)
	default:
		err = makeDirs(p.disk)
	}
	if err != nil {
		return fmt.Errorf("%w: remove the cause, and restart the driver", err)
	}
	return nil
}

func (p *pooled) wrongMarker(found *Marker) error {
	if found == nil {
		return fmt.Errorf("it is not mounted at %s, or has lost its marker: restart the driver", p.Dir())
	}
	return fmt.Errorf("%s holds disk %q of node %q: unmount it, put the right file at %s, and restart the driver", p.Dir(), found.Disk, found.Node, p.File())
}

func (p *pooled) unusable(cause error) error {
	return volume.ErrPrecondition.Errorf("pool %q cannot be used: %w", p.Name, cause)
}

func (p *pooled) setAbsent(cause error) {
	if cause == nil {
		p.absent.Store(nil)
	} else {
		p.absent.Store(new(p.unusable(cause)))
	}
	p.disk.probes.forget()
}

// check returns why a pool is absent, whatever its mount point shows.
func (p *pooled) check() error {
	if absent := p.absent.Load(); absent != nil {
		return *absent
	}
	err := p.CheckFile(p.length.Load())
	if err == nil {
		return nil
	}
	if hostErr := p.host.Marker.check(); hostErr != nil {
		err = hostAbsent(hostErr)
	}
	return p.unusable(err)
}

// checkHost is filesystem.Check for the disk under a pool, of whose failure the pool learns only by losing a write.
func (p *pooled) checkHost() error {
	if err := filesystem.Check(p.HostDir); err != nil {
		return fmt.Errorf("lies on disk %q, which %w", p.host.Name, err)
	}
	return nil
}

// PoolState is how a stopped node's pool is.
type PoolState int

// The states.
const (
	PoolAbsent PoolState = iota
	PoolUnmade
	PoolUnmounted
	PoolMounted
)

// PoolState tells what VetPools has found of a pool, and for an absent one why. It changes nothing.
func (d *Disk) PoolState() (PoolState, error) {
	p := d.pool
	cause := p.plan.Absent
	switch {
	case cause != nil:
	case p.plan.Make:
		return PoolUnmade, nil
	case !p.found.Mounted:
		return PoolUnmounted, nil
	default:
		var hung error
		if cause, hung = watchdog.Ask(d.probes.guard, watchdog.LongWait, p.CheckMount); hung != nil {
			cause = p.hung()
		}
	}
	if cause == nil {
		return PoolMounted, nil
	}
	d.pool.setAbsent(cause)
	return PoolAbsent, p.unusable(cause)
}

// MountPool mounts a pool for a recovery, after VetPools. It reports false for one that has yet to be made, and
// neither makes nor grows any.
func (d *Disk) MountPool() (exists bool, _ error) {
	// Nobody else waits for a recovery, and a mount after a power cut may have a long log to replay.
	plan, err := watchdog.Try(new(watchdog.Guard), 2*time.Minute, func() (pool.Plan, error) {
		_, plan, err := d.pool.open()
		return plan, err
	})
	switch {
	case errors.Is(err, watchdog.ErrHung):
		return true, d.pool.unusable(d.pool.hung())
	case plan.Make:
		d.pool.setAbsent(err)
		return false, nil
	case err != nil:
		return true, d.pool.unusable(err)
	}
	d.pool.plan, d.pool.found.Mounted = plan, true
	d.pool.setAbsent(nil)
	return true, nil
}

// owner derives a pool's marker from the UUID in its file, so that the pool need not be mounted. The file does not
// name the node.
func (p *pooled) owner(nodeID string) (*Marker, error) {
	found := p.Look()
	switch {
	case !found.HasFile:
		return nil, nil
	case found.Unreadable != nil:
		return nil, fmt.Errorf("%s %w", p.File(), found.Unreadable)
	}
	return &Marker{State: found.Superblock.UUID.String(), Node: nodeID, Disk: p.Name}, nil
}

// problems returns what is wrong with a pool that can be used.
func (p *pooled) problems() (problems []volume.Problem) {
	if holes, err := watchdog.Ask(p.disk.probes.guard, watchdog.ShortWait, p.Holes); err == nil && holes > 0 {
		problems = append(problems, *volume.NewImpairment(volume.Unallocated,
			"%s of pool %q are not allocated in %s, so the pool fails if disk %q fills up: make that much room there, and restart the driver",
			pool.Size(holes), p.Name, p.File(), p.host.Name))
	}
	if problem := p.sizeProblem.Load(); problem != nil {
		problems = append(problems, *problem)
	}
	return problems
}
