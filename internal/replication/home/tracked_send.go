package home

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/delta"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/changes"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// The primary of a tracked image has no clones. It has a bookmark for each moment that a standby may have, and reads the
// blocks of that bookmark for each sync. Those of a mounted image go into a spool first: a file without a name, which
// stays in the page cache if it is short. So the freeze waits for no network. A long backlog is sent ahead as a draft,
// straight from the image.

// The most that is to be spooled on the volume's disk, and in memory if that has no room.
const spoolOnDisk, spoolInMemory = 512 << 20, 16 << 20

var errNoBookmark = volume.ErrPending.Errorf("%w: try again", changes.ErrLost)

// IsTracked reports whether this node syncs a volume by its changed blocks. One that cannot track writes does so too on a
// disk where it could make no clones, but then only while the volume is not mounted.
func (m *Moments) IsTracked(rec *state.Volume) bool {
	if !volume.IsFilesystemImage(rec) || rec.Replica == nil || rec.Replica.OneStream {
		return false
	}
	d := m.disks.Named(rec.Disk)
	return m.copier.Changes().Check() == nil || d != nil && !d.MayShare()
}

// logOf returns the bookmarks of a volume's storage.
func (m *Moments) logOf(rec *state.Volume) changes.Log {
	return m.copier.Changes().Of(rec.ID, m.backings.Path(rec))
}

// Backlog is what a standby lacks of a tracked volume.
type Backlog struct {
	// Base is the latest of the standby's moments of which the primary has a bookmark. It is zero if there is none.
	Base  ownership.Moment
	Bytes int64
	// IsMounted says that it would go through a spool, and IsLong that it does not fit into one.
	IsMounted, IsLong bool
}

// Backlog tells how far behind a standby with some moments is.
func (s *Sender) Backlog(rec *state.Volume, theirs []ownership.Moment) Backlog {
	for _, m := range slices.Backward(theirs) {
		if changed := s.moments.logOf(rec).Since(moments.Bookmark(m)); changed != nil {
			isMounted := s.volumes.IsMounted(rec)
			return Backlog{m, changed.Bytes(), isMounted, isMounted && changed.Bytes() > s.moments.spoolLimit(rec)}
		}
	}
	return Backlog{}
}

func (m *Moments) spoolLimit(rec *state.Volume) int64 {
	return max(min(spoolOnDisk, m.disks.Named(rec.Disk).PassingFloor("").Room()/4), spoolInMemory)
}

// trackedMoment is where the delta of a moment or a draft is read from.
type trackedMoment struct {
	read *transfer.Read
	size int64
	// changed has the blocks of the delta. They are in the spool, or without one in the image.
	changed *blocks.Set
	spool   *os.File
	index   blocks.Index
	// mustBeStill is set for a moment without a spool, which a write to the image ends.
	mustBeStill bool
}

// Close frees what a tracked moment holds. It may be called on any Captured, and again.
func (t Captured) Close() {
	if t.tracked != nil && t.tracked.read != nil {
		t.tracked.read.Close()
		_ = t.tracked.spool.Close() // It may be nil.
		*t.tracked = trackedMoment{}
	}
}

// readIfChanged finds the blocks that a standby with the base of o lacks. It reports whether they make a new moment.
func (m *Moments) readIfChanged(ctx context.Context, dir moments.Dir, c *momentCapture, o CaptureOptions) (changed bool, _ error) {
	rec := c.taken.Record
	last, next := rec.Replica.History.Last(), c.next.History.Last()
	r, err := m.copier.BeginRead(ctx, c.source)
	if err != nil {
		return false, err
	}
	t := &trackedMoment{read: r, size: r.Image.Size(), changed: new(blocks.Set), mustBeStill: c.idle}
	c.taken.tracked = t
	if err := m.dropClones(ctx, dir, c, r); err != nil {
		return false, err
	}
	if o.Base != (ownership.Moment{}) {
		if t.changed = r.Since(moments.Bookmark(o.Base)); t.changed == nil {
			return false, errNoBookmark
		}
	}
	sinceLast := r.Since(moments.Bookmark(last))
	if !c.idle {
		if err := m.spool(ctx, rec, t); err != nil {
			return false, err
		}
	}
	if !o.Anew && sinceLast != nil && sinceLast.IsEmpty() && !r.HasChanged {
		return false, nil
	}
	if err := dir.LeaveTrace(next, last); err != nil {
		return false, err
	}
	defer fault.Point("replica.captured")
	m.snapshotOps.Moments().Add(rec, next, nil) // A standby holds it only once it is to be sent there.
	return true, r.Keep(moments.Bookmark(next), nil)
}

// dropClones removes the moments from before a volume was tracked, which make its image share blocks.
func (m *Moments) dropClones(ctx context.Context, dir moments.Dir, c *momentCapture, r *transfer.Read) error {
	rec := c.taken.Record
	last := rec.Replica.History.Last()
	if len(dir.Finished()) == 0 {
		return nil
	}
	if c.idle && dir.Has(last) {
		if isSame, err := m.differ(rec).Equal(ctx, dir.Path(last), c.source.Storage.Path); err != nil {
			return err
		} else if isSame {
			if err := r.Keep(moments.Bookmark(last), nil); err != nil {
				return err
			}
		}
	}
	_, err := dir.GiveUp(nil, last)
	return err
}

// spool makes a consistent read of the blocks that are changed, and of those that change meanwhile.
func (m *Moments) spool(ctx context.Context, rec *state.Volume, t *trackedMoment) error {
	d := m.disks.Named(rec.Disk)
	floor := d.PassingFloor("")
	var fd int
	var err error
	if m.spoolLimit(rec) > spoolInMemory {
		fd, err = unix.Open(d.VolumesDir(), unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
	} else {
		floor = nil
		fd, err = unix.MemfdCreate("spool", unix.MFD_CLOEXEC)
	}
	if err != nil {
		return &os.PathError{Op: "make a temporary file in", Path: d.VolumesDir(), Err: err}
	}
	t.spool = os.NewFile(uintptr(fd), "spool")
	packer := blocks.NewPacker(ctx, t.spool, 0, floor)
	packer.IsTemporary = true
	var to blocks.Writer = packer
	if floor == nil {
		to = smallSpool{packer}
	}
	if err := t.read.Copy(ctx, t.changed, to); err != nil {
		return err
	}
	t.index, err = packer.Finish()
	t.size, t.changed = t.read.Size, t.index.Blocks()
	return err
}

// smallSpool is one in memory.
type smallSpool struct{ *blocks.Packer }

func (s smallSpool) Write(first int64, data []byte) error {
	if s.Bytes() > 4*spoolInMemory {
		return volume.ErrNoRoom.Errorf("the primary's disk has no room for the changes of one sync: free some space there")
	}
	return s.Packer.Write(first, data)
}

// send writes the delta.
func (t *trackedMoment) send(ctx context.Context, w io.Writer, d Delta) error {
	err := delta.SendBlocks(w, delta.Blocks{Size: t.size, IsWhole: d.Base == ownership.Moment{}, Give: func(to blocks.Writer) error {
		if t.spool != nil {
			return blocks.Unpack(ctx, t.spool, t.index, t.changed, to)
		}
		if _, err := blocks.Copy(ctx, t.read.Image, t.changed, to, blocks.Fast); err != nil {
			return err
		}
		return t.read.CheckLength()
	}})
	if err != nil || !t.mustBeStill {
		return err
	}
	// The standby commits no moment from a stream that ends in an error.
	if written, err := t.read.Take(); err != nil || written.IsEmpty() {
		return err
	}
	return volume.ErrPending.Errorf("%w again while its changes were being sent: try again", volume.ErrInUse)
}

// beginRead follows the changes to a tracked primary's image, and runs then with the lock of its moments held. The read
// holds no pin, so that a slow standby holds up no request. If the image is replaced meanwhile, the read is lost.
func (s *Sender) beginRead(caller context.Context, id string, then func(*live.Volume, *transfer.Read) error) (r *transfer.Read, _ error) {
	err := s.moments.withMoments(caller, id, func(ctx context.Context, v *live.Volume, _ moments.Dir) error {
		src, err := s.sources.PinVolume(ctx, id)
		if err != nil {
			return err
		}
		defer src.Close()
		// What the workload has cached would otherwise be left for the spool. A filesystem that has failed can still be read.
		_ = s.moments.copier.Flush(ctx, src)
		if r, err = s.moments.copier.BeginRead(ctx, src); err != nil {
			return err
		}
		return then(v, r)
	})
	if err != nil && r != nil {
		r.Close()
	}
	return r, err
}

// Draft prepares the delta to a draft, for the standby on a node. The caller closes the result.
func (s *Sender) Draft(ctx context.Context, id, node string, d Delta) (taken Captured, _ error) {
	t := new(trackedMoment)
	r, err := s.beginRead(ctx, id, func(v *live.Volume, r *transfer.Read) error {
		taken.Record, taken.AsOf, t.size = v.Record(), time.Now(), r.Image.Size()
		if d.Base == (ownership.Moment{}) {
			t.changed = blocks.All(t.size)
			t.changed.Remove(blocks.Run{Count: d.Position / blocks.Size})
		} else if t.changed = r.Since(moments.Bookmark(d.Base)); t.changed == nil {
			return errNoBookmark
		}
		if d.Position > 0 {
			return nil // It keeps the bookmark from when it was begun. Without that, it is compared afterwards.
		}
		s.moments.snapshotOps.Moments().Add(v.Record(), d.Moment, []string{node})
		return r.Keep(moments.Bookmark(d.Moment), nil)
	})
	if err != nil {
		return taken, err
	}
	t.read, taken.tracked = r, t
	return taken, nil
}

// Checksums runs read on the stream that Verifier.WriteChecksums writes on another node.
type Checksums func(ctx context.Context, read func(io.Reader) error) error

// Compare makes the bookmark of a standby's moment, by reading all of the image and the checksums of that moment.
func (s *Sender) Compare(ctx context.Context, id, node string, m ownership.Moment, theirs Checksums) error {
	r, err := s.beginRead(ctx, id, func(*live.Volume, *transfer.Read) error { return nil })
	if err != nil {
		return err
	}
	defer r.Close()
	fault.Point("replica.compare")
	differing, err := differences(ctx, r.Image, theirs, blocks.Gentle)
	if err != nil {
		return err
	}
	return s.moments.withMoments(ctx, id, func(_ context.Context, v *live.Volume, _ moments.Dir) error {
		if err := volume.RefuseStandby(v.Record()); err != nil {
			return err
		}
		s.moments.snapshotOps.Moments().Add(v.Record(), m, []string{node})
		return r.Keep(moments.Bookmark(m), differing)
	})
}

func differences(ctx context.Context, image blocks.Image, theirs Checksums, pace blocks.Pace) (differing *blocks.Set, err error) {
	err = theirs(ctx, func(stream io.Reader) error {
		sums, finish, err := blocks.ReadChecksums(stream)
		if err != nil {
			return err
		}
		if differing, err = blocks.Differences(ctx, image, sums, pace); err != nil {
			return err
		}
		return finish()
	})
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return differing, err
}
