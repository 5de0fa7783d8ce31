package live

import (
	"context"
	"errors"
	"sync"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/work"
	"github.com/hostpath-csi/hostpath-csi/internal/records"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/backing"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/keylock"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Volumes is the table of a node's volumes.
type Volumes struct {
	*records.Table[state.Volume, *Volume]
	nodeKey  string
	work     *work.Worker
	store    *records.Store
	disks    *disk.Set
	backings *backing.Node
	attacher volume.Attacher

	momentLocks keylock.Set
	mu          sync.RWMutex
	subscribers []func(*Volume, Event)
}

// Config is what the table of volumes works with.
type Config struct {
	NodeKey  string
	Work     *work.Worker
	Store    *records.Store
	Disks    *disk.Set
	Backings *backing.Node
	Attacher volume.Attacher
}

// NewVolumes returns the table of the records that the store was opened with.
func NewVolumes(cfg Config, stored []*state.Volume) *Volumes {
	vs := &Volumes{
		nodeKey: cfg.NodeKey, work: cfg.Work, store: cfg.Store, disks: cfg.Disks, backings: cfg.Backings,
		attacher: cfg.Attacher,
	}
	vs.Table = records.NewTable(cfg.Store, records.Volumes, stored, vs.New)
	return vs
}

// New returns the volume for a record that is about to be added to the table.
func (vs *Volumes) New(rec *state.Volume) *Volume { return &Volume{backing: vs.backings.New(rec)} }

// AddStatic lists a volume that the configuration declares, and that has no stored record.
func (vs *Volumes) AddStatic(declared disk.NamedDir) error {
	if vs.ByName(declared.Name) != nil {
		return errors.New("another volume has its name")
	}
	rec, b, err := vs.backings.NewStatic(declared, vs.store.NewMeta(state.User))
	if err != nil {
		return err
	}
	v := &Volume{backing: b}
	v.SetReplayed(true)
	vs.Add(v, rec)
	return nil
}

// RecordOf returns the record with a UUID or a static name, in whatever phase, or nil.
func (vs *Volumes) RecordOf(id string) *state.Volume {
	if v := vs.ByID(id); v != nil {
		return v.Record()
	}
	return nil
}

// FindAny finds a volume by its whole ID, deleted or not. Which it is can be told only under its lock.
func (vs *Volumes) FindAny(id string) (*Volume, error) {
	local, _, _ := ident.Split(id)
	if v := vs.ByID(local); v != nil && v.WholeID() == id {
		return v, nil
	}
	return nil, volume.ErrNotFound.Errorf("no deleted volume %q is kept: see \"hostpath-csi volume list --deleted\"", id)
}

// Locate tells what this node has of a volume. To find a tombstone takes a reading of the record logs.
func (vs *Volumes) Locate(id string, tombstone bool) volume.Whereabouts {
	v, err := vs.FindAny(id)
	if err != nil {
		var found volume.Whereabouts
		if local, _, _ := ident.Split(id); tombstone {
			found.Presence, found.Tombstone = vs.store.Tombstone(local)
		}
		return found
	}
	rec := v.Record()
	if rec.Replica == nil {
		return volume.Whereabouts{Presence: volume.AsPrimary, Primary: vs.nodeKey}
	}
	found := volume.Whereabouts{Presence: volume.AsPrimary, Primary: rec.Replica.View.Term.Primary, Replicated: true}
	switch home := rec.Replica; {
	case home.Role == ownership.Former && home.View.HasHome(home.Node):
		found.Presence, found.Tombstone = volume.DeletedHere, new(ownership.Tombstone(home.Home))
	case home.Role == ownership.Former:
		found.Presence, found.LeftIn = volume.OldCopy, home.View.Term
	case rec.Phase == state.Ready && (rec.IsStandby() || vs.store.IsUnverified(rec.ID)):
		// A primary whose disk has been absent since the start cannot record that another node has been promoted.
		found.Presence = volume.AsStandby
	case rec.IsStandby():
		found.Presence = volume.Unknown
	}
	return found
}

// OwnerOr returns the owner that a snapshot or a backup has recorded, or else the one that its volume has got since.
func (vs *Volumes) OwnerOr(recorded, volumeID string) string {
	if of := vs.RecordOf(volumeID); recorded == "" && of != nil {
		return of.Owner
	}
	return recorded
}

// IsMounted reports whether a volume is staged or published on this node.
func (vs *Volumes) IsMounted(rec *state.Volume) bool { return len(vs.attacher.Mounts(rec.ID)) > 0 }

// Change runs fn under a volume's lock, and names the volume in its error.
func (vs *Volumes) Change(ctx context.Context, v *Volume, fn func(context.Context) error) error {
	return volume.About("volume", v.Record().Name, vs.work.Do(ctx, v.Lock, fn))
}

// ChangeRecord is Change for a caller who leaves the content as it is.
func (vs *Volumes) ChangeRecord(ctx context.Context, v *Volume, fn func(context.Context) error) error {
	return volume.About("volume", v.Record().Name, vs.work.Do(ctx, v.LockRecord, fn))
}

// EnsureDurable comes before any use of a volume with other homes, and before its record is changed or told to them.
// Its lock is held.
func (vs *Volumes) EnsureDurable(v *Volume) error {
	if err := vs.store.EnsureLogged(v.Record()); err != nil {
		return err
	}
	return v.RewriteIfUncertain()
}

// MomentsOf returns the directory of a volume's moments. Its disk must be configured.
func (vs *Volumes) MomentsOf(rec *state.Volume) moments.Dir {
	return moments.Of(vs.disks.Named(rec.Disk), rec.ID)
}

// LockMoments waits for the right to change a volume's moments. It comes before the volume's own lock.
func (vs *Volumes) LockMoments(ctx context.Context, id string) (unlock func(), err error) {
	return vs.momentLocks.Lock(ctx, id)
}

// Event says what has changed about a volume.
type Event int

const (
	// NewSettings is for a volume that has come or gone, or has other parameters, another owner or another role.
	NewSettings Event = iota
	// NewContent is for a change that matters only to its other homes: of its size, its data or the list of its homes.
	NewContent
)

// Subscribe has changed called after each change to a volume. It may be called with locks held, and must not block.
func (vs *Volumes) Subscribe(changed func(*Volume, Event)) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	vs.subscribers = append(vs.subscribers, changed)
}

// Announce tells the subscribers of a change.
func (vs *Volumes) Announce(v *Volume, event Event) {
	vs.mu.RLock()
	subscribers := vs.subscribers
	vs.mu.RUnlock()
	for _, changed := range subscribers {
		changed(v, event)
	}
}
