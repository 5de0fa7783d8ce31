package schedule

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const day = 24 * time.Hour

var errBroken = errors.New("broken")

// fakeNode keeps volumes and their snapshots in memory. The clock of synctest starts at midnight.
type fakeNode struct {
	t    *testing.T
	stop func() // ends the scheduler

	mu      sync.Mutex
	volumes map[string]*fakeVolume
	changed func(id string)
}

type fakeVolume struct {
	Scheduled
	take     func(context.Context) error // nil succeeds
	attempts []time.Time
	inUse    string // a snapshot that cannot be deleted
}

func withNode(t *testing.T, test func(*testing.T, *fakeNode)) {
	synctest.Test(t, func(t *testing.T) {
		n := &fakeNode{t: t, volumes: map[string]*fakeVolume{}}
		n.start()
		test(t, n)
	})
}

func (n *fakeNode) start() {
	ctx, cancel := context.WithCancel(n.t.Context())
	n.stop = cancel
	Start(ctx, Config{Volumes: n, Snapshots: n, Log: hclog.NewNullLogger()})
	synctest.Wait()
}

func (n *fakeNode) Watch(changed func(id string)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.changed = changed
	for id := range n.volumes {
		changed(id)
	}
}

func (n *fakeNode) Of(id string) (Scheduled, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	v := n.volumes[id].Scheduled
	v.Snapshots = slices.Clone(v.Snapshots)
	return v, len(v.Schedule) > 0
}

func (n *fakeNode) Take(ctx context.Context, id string) error {
	var take func(context.Context) error
	n.edit(id, func(v *fakeVolume) { take, v.attempts = v.take, append(v.attempts, time.Now()) })
	if take != nil {
		if err := take(ctx); err != nil {
			return err
		}
	}
	n.edit(id, func(v *fakeVolume) {
		v.Snapshots = slices.Insert(v.Snapshots, 0, volume.Snapshot{ID: fmt.Sprint(id, len(v.attempts)), Created: time.Now()})
	})
	return nil
}

func (n *fakeNode) ReleaseScheduled(_ context.Context, id string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, v := range n.volumes {
		if v.inUse == id {
			return volume.ErrPrecondition.Errorf("it is being restored")
		}
		v.Snapshots = slices.DeleteFunc(v.Snapshots, func(s volume.Snapshot) bool { return s.ID == id })
	}
	return nil
}

// edit changes a volume without telling the scheduler.
func (n *fakeNode) edit(id string, change func(*fakeVolume)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.volumes[id] == nil {
		n.volumes[id] = new(fakeVolume)
	}
	change(n.volumes[id])
}

func (n *fakeNode) schedule(id, text string) {
	n.edit(id, func(v *fakeVolume) { v.Schedule = parse(n.t, text) })
	n.changed(id)
	synctest.Wait()
}

func (n *fakeNode) failWith(id string, err error) {
	n.edit(id, func(v *fakeVolume) { v.take = func(context.Context) error { return err } })
}

// wantAttempts lets time pass, and checks when snapshots of a volume were attempted meanwhile or at its beginning.
func (n *fakeNode) wantAttempts(id string, during time.Duration, want ...time.Duration) {
	n.t.Helper()
	began := time.Now()
	time.Sleep(during)
	synctest.Wait()
	var got []time.Duration
	n.edit(id, func(v *fakeVolume) {
		for _, at := range v.attempts {
			if !at.Before(began) {
				got = append(got, at.Sub(began))
			}
		}
	})
	if !slices.Equal(got, want) {
		n.t.Errorf("%s was attempted after %v, want %v", id, got, want)
	}
}

// wantKept checks a volume's snapshots, newest first. Each is named for its volume and the number of its attempt.
func (n *fakeNode) wantKept(id string, want ...string) {
	n.t.Helper()
	synctest.Wait()
	v, _ := n.Of(id)
	var got []string
	for _, s := range v.Snapshots {
		got = append(got, s.ID)
	}
	if !slices.Equal(got, want) {
		n.t.Errorf("%s has %q, want %q", id, got, want)
	}
}

func TestASnapshotIsTakenAtOnceAndThenInEachPeriod(t *testing.T) {
	withNode(t, func(t *testing.T, n *fakeNode) {
		offset := stagger("a", parse(t, "hourly=2"))
		n.schedule("a", "hourly=2")
		n.wantAttempts("a", 3*time.Hour, 0, time.Hour+offset, 2*time.Hour+offset)
		n.schedule("a", "none")
		n.wantAttempts("a", day)
		n.wantKept("a", "a3", "a2")
		n.schedule("a", "hourly=2")
		n.wantAttempts("a", time.Minute, 0)
	})
}

func TestOldSnapshotsArePrunedOnlyAfterANewOne(t *testing.T) {
	withNode(t, func(_ *testing.T, n *fakeNode) {
		n.schedule("a", "hourly=2,daily=2")
		time.Sleep(3 * day)
		n.wantKept("a", "a72", "a71", "a49", "a25")

		n.edit("a", func(v *fakeVolume) { v.inUse = "a49" })
		n.schedule("a", "hourly=1")
		n.wantKept("a", "a72", "a71", "a49", "a25")
		time.Sleep(time.Hour)
		n.wantKept("a", "a73", "a49")

		n.edit("a", func(v *fakeVolume) { v.inUse = "" })
		n.failWith("a", errBroken)
		time.Sleep(day)
		n.wantKept("a", "a73", "a49")
	})
}

func TestANewVolumeIsSnapshottedAgainDuringItsWarmup(t *testing.T) {
	withNode(t, func(_ *testing.T, n *fakeNode) {
		n.edit("a", func(v *fakeVolume) { v.Warmup = volume.WarmupOf(&state.Volume{FirstUsed: time.Now().UnixNano()}) })
		n.schedule("a", "monthly=2")
		n.wantAttempts("a", day, 0, 30*time.Second, 10*time.Minute)
		n.wantKept("a", "a3")
	})
}

// The clock of synctest cannot be set. Moving the snapshots' dates the other way looks the same to the scheduler.
func TestAJumpOfTheClockIsNoticedAndMadeUpOnce(t *testing.T) {
	for name, jump := range map[string]time.Duration{"forward": 400 * day, "back": -400 * day} {
		t.Run(name, func(t *testing.T) {
			withNode(t, func(_ *testing.T, n *fakeNode) {
				n.schedule("a", "daily=3")
				time.Sleep(time.Minute)
				n.edit("a", func(v *fakeVolume) { v.Snapshots[0].Created = v.Snapshots[0].Created.Add(-jump) })
				n.wantAttempts("a", 23*time.Hour, ClockCheckInterval-time.Minute)
				n.wantKept("a", "a2", "a1")
			})
		})
	}
}

func TestFailuresBackOffUntilASuccess(t *testing.T) {
	const s = time.Second
	withNode(t, func(t *testing.T, n *fakeNode) {
		n.failWith("a", errBroken)
		n.schedule("a", "daily=1")
		n.wantAttempts("a", time.Hour, 0, 10*s, 30*s, 70*s, 150*s, 310*s, 630*s, 1270*s, 2170*s, 3070*s)

		n.failWith("a", nil)
		n.schedule("a", "daily=1") // A change ends the backoff.
		n.wantAttempts("a", 23*time.Hour, 0)

		n.failWith("a", errBroken)
		due := stagger("a", parse(t, "daily=1"))
		n.wantAttempts("a", due+time.Minute, due, due+10*s, due+30*s)

		n.failWith("b", errBroken)
		n.schedule("b", "15s=1")
		n.wantAttempts("b", time.Minute, 0, 10*s, 25*s, 40*s, 55*s)
	})
}

func TestOnlyWhatIsDueIsTakenAfterARestart(t *testing.T) {
	withNode(t, func(_ *testing.T, n *fakeNode) {
		n.schedule("hourly", "hourly=9")
		n.schedule("daily", "daily=9")
		n.stop()
		n.wantAttempts("hourly", 5*time.Hour, 0)
		n.start()
		n.wantAttempts("hourly", time.Minute, 0)
		n.wantKept("daily", "daily1")
	})
}

func TestASnapshotThatWasInterruptedForAUserIsRetriedAtOnce(t *testing.T) {
	withNode(t, func(_ *testing.T, n *fakeNode) {
		n.edit("a", func(v *fakeVolume) {
			v.take = func(context.Context) error {
				time.Sleep(time.Second)
				n.failWith("a", nil)
				return context.Canceled
			}
		})
		n.schedule("a", "daily=1")
		n.wantAttempts("a", time.Hour, 0, time.Second)
	})
}

func TestAVolumeOrADiskThatHangsDelaysNoOther(t *testing.T) {
	withNode(t, func(t *testing.T, n *fakeNode) {
		interrupted := make(chan string, 9)
		add := func(id, disk string, hangs bool) {
			n.edit(id, func(v *fakeVolume) {
				v.Disk = disk
				v.take = func(ctx context.Context) error {
					if hangs {
						<-ctx.Done()
						interrupted <- id
					}
					return ctx.Err()
				}
			})
			n.schedule(id, "hourly=1")
		}
		for _, id := range []string{"x", "y", "z"} {
			add(id, "dead", true)
		}
		add("hung", "good", true)
		add("a", "good", false)
		n.schedule("hung", "1s=1")
		n.wantAttempts("hung", day, 0)
		n.wantKept("a", "a24")
		n.stop()
		synctest.Wait()
		if len(interrupted) != takenAtOnce+1 {
			t.Errorf("%d snapshots were under way", len(interrupted))
		}
	})
}
