package replication

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// fakeStore is one node's disk, with at most one volume. It commits the real steps of the package ownership. The
// volume's content is a string, and a delta carries all of it.
type fakeStore struct {
	node     string
	history  fakeHistory
	verifier fakeVerifier
	leases   fakeLeases

	mu        sync.Mutex
	changed   func(id string)
	branch    string
	rec       *state.Volume
	left      volume.Whereabouts // what a volume that has gone has left
	data      string             // of a primary or a deposed one
	mounted   bool
	fence     writeState
	moments   map[ownership.Moment]string
	holds     map[string][]ownership.Moment // by node
	diverged  []string                      // the content of each divergence snapshot
	shipments []home.Shipment
	unfit     error
	hangs     bool  // a receive never ends by itself
	sendErr   error // ends each delta after its data
}

func (s *fakeStore) asStore() Store {
	s.verifier.store = s
	return Store{Records: s, Health: s, Moments: s, Sender: s, Receiver: s, Placement: s, Mounts: s, Snapshots: &s.history, History: &s.history, Verifier: &s.verifier, Volumes: s, Contents: s, Leases: &s.leases}
}

// read runs fn under the lock.
func read[T any](s *fakeStore, fn func() T) T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fn()
}

// update runs fn under the lock on a copy of the record, and commits that copy unless fn has removed the volume. Like
// the engine, it tells the service of a new role or view, but not of a new moment.
func (s *fakeStore) update(fn func(rec *state.Volume) error) error {
	s.mu.Lock()
	before, changed := s.rec, s.changed
	if before == nil {
		s.mu.Unlock()
		return volume.NotFound("volume", volumeID)
	}
	rec := *before
	rec.Replica = new(*before.Replica)
	err := fn(&rec)
	if s.rec != nil {
		s.rec = &rec
	}
	isNews := s.rec == nil || rec.Replica.Role != before.Replica.Role || rec.Replica.View.Supersedes(before.Replica.View)
	s.mu.Unlock()
	if isNews {
		changed(volumeID)
	}
	return err
}

// step commits a step of the package ownership, unless that is refused.
func step(rec *state.Volume, next func(ownership.Home) (ownership.Home, error)) error {
	home, err := next(rec.Replica.Home)
	if err != nil {
		return volume.ErrPending.Errorf("%w: try again", err)
	}
	rec.Replica.Home = home
	return nil
}

// remove drops the volume, and leaves a tombstone. The lock is held.
func (s *fakeStore) remove(home ownership.Home) {
	s.rec, s.data, s.moments, s.left = nil, "", map[ownership.Moment]string{}, volume.Whereabouts{Presence: volume.MovedAway}
	if home.View.HasHome(s.node) {
		s.left = volume.Whereabouts{Presence: volume.DeletedHere, Tombstone: new(ownership.Tombstone(home))}
	}
}

func (s *fakeStore) Observe(f home.Observer) {
	s.mu.Lock()
	s.changed, s.branch = f.Changed, rand.Text()
	s.mu.Unlock()
	for _, id := range s.IDs() {
		f.Changed(id)
	}
}

func (s *fakeStore) IDs() []string {
	if s.Record(volumeID) == nil {
		return nil
	}
	return []string{volumeID}
}

func (s *fakeStore) Record(id string) *state.Volume {
	if id != volumeID {
		return nil
	}
	return read(s, func() *state.Volume { return s.rec })
}

func (s *fakeStore) Named(name string) string {
	if rec := s.Record(volumeID); rec != nil && rec.Name == name {
		return volumeID
	}
	return ""
}

func (s *fakeStore) Locate(_ string, tombstone bool) (found volume.Whereabouts) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.rec.IsStandby():
		found.Presence = volume.AsStandby
	case s.rec != nil:
		found.Presence = volume.AsPrimary
	case tombstone:
		found = s.left
	}
	return found
}

func (s *fakeStore) ChangeHomes(_ context.Context, _ string, _ home.Addition, next func(ownership.Home) (ownership.Home, error)) error {
	return s.update(func(rec *state.Volume) error { return step(rec, next) })
}

func (s *fakeStore) Learn(_ context.Context, _ string, theirs *state.Volume) error {
	return s.update(func(rec *state.Volume) error {
		if theirs.Replica.View.Supersedes(rec.Replica.View) {
			rec.Replica.Home, rec.Bytes = rec.Replica.Learn(theirs.Replica.Home), max(rec.Bytes, theirs.Bytes)
		}
		return nil
	})
}

func (s *fakeStore) Leave(_ context.Context, _ string, next func(ownership.Home) ownership.Home) error {
	return s.update(func(rec *state.Volume) error {
		rec.Replica.Home = next(rec.Replica.Home)
		if rec.Replica.Role == ownership.Former {
			s.remove(rec.Replica.Home)
		}
		return nil
	})
}

func (s *fakeStore) LacksData(rec *state.Volume) bool {
	return rec.IsStandby() && len(rec.Replica.History) == 0
}

func (s *fakeStore) CheckTakeOver(context.Context, *state.Volume) error {
	return read(s, func() error { return s.unfit })
}

func (s *fakeStore) Moments(*state.Volume) moments.Contents {
	s.mu.Lock()
	defer s.mu.Unlock()
	return moments.Contents{Moments: slices.SortedFunc(maps.Keys(s.moments), func(a, b ownership.Moment) int { return int(a.Serial) - int(b.Serial) })}
}

func (s *fakeStore) Hold(_ *state.Volume, nodes []string, wanted []ownership.Moment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holds == nil {
		s.holds = map[string][]ownership.Moment{}
	}
	for _, node := range nodes {
		s.holds[node] = slices.Clone(wanted)
	}
}

func (s *fakeStore) Held(_ *state.Volume, nodes []string) []ownership.Moment {
	return read(s, func() []ownership.Moment { return s.held(nodes) })
}

// held is Held for a caller who has the lock.
func (s *fakeStore) held(nodes []string) (held []ownership.Moment) {
	for _, node := range nodes {
		held = append(held, s.holds[node]...)
	}
	return held
}

func (s *fakeStore) Prune(context.Context, string) error {
	return s.update(func(rec *state.Volume) error {
		keep := append(s.held(rec.Replica.View.Others(s.node)), rec.Replica.History.Last())
		maps.DeleteFunc(s.moments, func(m ownership.Moment, _ string) bool { return !slices.Contains(keep, m) })
		return nil
	})
}

// isCaptured reports whether the last moment has all that was written. The lock is held.
func (s *fakeStore) isCaptured(rec *state.Volume) bool {
	last, has := s.moments[rec.Replica.History.Last()]
	return has && last == s.data
}

// capture takes a moment. The lock is held.
func (s *fakeStore) capture(rec *state.Volume) error {
	if err := step(rec, func(h ownership.Home) (ownership.Home, error) { return h.Capture(s.branch) }); err != nil {
		return err
	}
	s.moments[rec.Replica.History.Last()], rec.Replica.AsOf = s.data, time.Now().UnixNano()
	return nil
}

func (s *fakeStore) Capture(_ context.Context, _ string, o home.CaptureOptions) (taken home.Captured, _ error) {
	err := s.update(func(rec *state.Volume) error {
		taken = home.Captured{Record: rec, AsOf: time.Now()}
		switch {
		case rec.IsStandby():
			return volume.RefuseStandby(rec)
		case o.Idle && s.mounted:
			return errMounted
		case o.Anew || !s.isCaptured(rec):
			return s.capture(rec)
		}
		return nil
	})
	return taken, err
}

func (s *fakeStore) Send(_ context.Context, _ home.Captured, d home.Delta, w io.Writer) error {
	if _, err := io.WriteString(w, read(s, func() string { return s.moments[d.Moment] })); err != nil {
		return err
	}
	return read(s, func() error { return s.sendErr })
}

func (s *fakeStore) HandOver(_ context.Context, _ string, to ownership.Report) error {
	return s.update(func(rec *state.Volume) error {
		if s.mounted || !s.isCaptured(rec) {
			return errMounted
		}
		rec.Replica.AsOf = time.Now().UnixNano()
		return step(rec, func(h ownership.Home) (ownership.Home, error) { return h.HandOver(to) })
	})
}

func (s *fakeStore) Receive(ctx context.Context, _ string, theirs *state.Volume, shipment home.Shipment, stream io.Reader) error {
	var data bytes.Buffer
	if _, err := data.ReadFrom(stream); err != nil {
		return err
	}
	if read(s, func() bool { return s.hangs }) {
		<-ctx.Done()
		return ctx.Err()
	}
	return s.update(func(rec *state.Volume) (err error) {
		if _, has := s.moments[shipment.Base]; !has && shipment.Base != (ownership.Moment{}) {
			return volume.ErrPending.Errorf("the base is gone")
		}
		if rec.Replica.Home, err = rec.Replica.Receive(theirs.Replica.Home); err != nil {
			return volume.ErrPending.Errorf("%w: try again", err)
		}
		s.moments[shipment.Moment], rec.Replica.AsOf = data.String(), shipment.AsOf.UnixNano()
		s.shipments = append(s.shipments, shipment)
		return nil
	})
}

func (s *fakeStore) NeedsDemotion(rec *state.Volume) bool {
	return rec.IsStandby() && rec.Replica.Role != ownership.Standby
}

func (s *fakeStore) Demote(context.Context, string) error {
	return s.update(func(rec *state.Volume) error {
		if rec.Replica.Role == ownership.Deposed && s.mounted {
			return errMounted
		}
		if rec.Replica.Role == ownership.Deposed && !s.isCaptured(rec) {
			if err := s.capture(rec); err != nil {
				return err
			}
		}
		rec.Replica.Home = rec.Replica.Demote()
		if rec.Replica.Role == ownership.Diverged {
			s.diverged, rec.Replica.Home = append(s.diverged, s.moments[rec.Replica.History.Last()]), rec.Replica.Keep()
		}
		return nil
	})
}

func (s *fakeStore) Promote(ctx context.Context, id string, from ownership.Term) error {
	if err := s.Demote(ctx, id); err != nil {
		return err
	}
	return s.update(func(rec *state.Volume) error {
		if rec.Replica.View.Term != from {
			return volume.ErrPending.Errorf("its primary has changed meanwhile")
		}
		return step(rec, ownership.Home.Promote)
	})
}

func (s *fakeStore) TakeOver(context.Context, string) (tookOver bool, _ error) {
	err := s.update(func(rec *state.Volume) error {
		tookOver = rec.Replica.IsGranted()
		if !tookOver {
			return nil
		}
		s.data, s.branch = s.moments[rec.Replica.History.Last()], rand.Text()
		return step(rec, ownership.Home.TakeOver)
	})
	return tookOver, err
}

func (s *fakeStore) Join(_ context.Context, a home.Arrival) error {
	home, err := ownership.Join(s.node, rand.Text(), a.Record.Replica.Home)
	if err != nil {
		return err
	}
	s.insert(*a.Record, home)
	return nil
}

func (s *fakeStore) insert(rec state.Volume, home ownership.Home) {
	s.mu.Lock()
	rec.Replica = &state.Replica{Home: home}
	s.rec = &rec
	changed := s.changed
	s.mu.Unlock()
	changed(volumeID)
}

func (s *fakeStore) Discard(context.Context, string) error {
	return s.update(func(rec *state.Volume) error {
		s.remove(rec.Replica.Home)
		return nil
	})
}

var errMounted = volume.ErrPrecondition.Errorf("%w, at the test's target", volume.ErrInUse)

func (s *fakeStore) CheckUnmounted(id string) error {
	if s.IsMounted(id) {
		return errMounted
	}
	return nil
}

func (s *fakeStore) IsMounted(string) bool                      { return read(s, func() bool { return s.mounted }) }
func (s *fakeStore) IsPublished(id string) bool                 { return s.IsMounted(id) }
func (s *fakeStore) Unstage(_ context.Context, id string) error { return s.CheckUnmounted(id) }

func (s *fakeStore) Get(id string) (volume.Volume, error) {
	if s.Record(id) == nil {
		return volume.Volume{}, volume.NotFound("volume", id)
	}
	return volume.Volume{ID: id}, nil
}

func (s *fakeStore) Expand(_ context.Context, id string, size volume.Range) (volume.Volume, error) {
	return volume.Volume{ID: id}, s.update(func(rec *state.Volume) error {
		rec.Bytes = size.Min
		rec.Amend()
		return nil
	})
}

func (s *fakeStore) ExpandFilesystem(ctx context.Context, id string, size volume.Range) (volume.Volume, error) {
	return s.Expand(ctx, id, size)
}

// The fake disk is healthy and has room, its volume has a home from the start, and its writes are not tracked.

func (*fakeStore) IsDurable(*state.Volume) bool                                      { return true }
func (*fakeStore) Prepare(context.Context, string) error                             { return nil }
func (*fakeStore) MeetOtherGeneration(context.Context, string, ownership.Term) error { return nil }
func (*fakeStore) Fault(context.Context, string) error                               { return nil }
func (*fakeStore) StorageFault(string) error                                         { return nil }
func (*fakeStore) CheckInstant(*state.Volume) error                                  { return nil }
func (*fakeStore) CheckRoomToShare(context.Context, string) error                    { return nil }
func (*fakeStore) CheckJoin(context.Context, home.Arrival) error                     { return nil }
func (*fakeStore) Measure(context.Context, home.Captured, home.Delta) int64          { return 0 }
func (*fakeStore) IsTracked(*state.Volume) bool                                      { return false }
func (s *fakeStore) CountBases(rec *state.Volume) int                                { return len(s.Moments(rec).Moments) }

// These need real storage, and test/standby covers them.

func (*fakeStore) Backlog(*state.Volume, []ownership.Moment) home.Backlog { return home.Backlog{} }

func (*fakeStore) Compare(context.Context, string, string, ownership.Moment, home.Checksums) error {
	return errors.ErrUnsupported
}

func (*fakeStore) Draft(context.Context, string, string, home.Delta) (home.Captured, error) {
	return home.Captured{}, errors.ErrUnsupported
}

func (*fakeStore) MoveToDisk(context.Context, string, string) error { return errors.ErrUnsupported }

func (*fakeStore) Describe(volume.Source) (volume.Content, error) {
	return volume.Content{}, errors.ErrUnsupported
}

func (*fakeStore) CheckArrive(context.Context, home.Arrival, volume.Content) error {
	return errors.ErrUnsupported
}

func (*fakeStore) Arrive(context.Context, home.Arrival, home.Shipment, io.Reader) error {
	return errors.ErrUnsupported
}
