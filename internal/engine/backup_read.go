package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Still is a volume or a snapshot while a backup reads it.
type Still struct {
	// Record is its volume's. For the snapshot of a deleted volume, it has what the snapshot knows.
	Record  state.Volume
	Content volume.Content
	At      time.Time // the instant that it shows
	// Path is a directory named volume.VisitedName, or for raw block an image or a device.
	Path string
	// IsTemporary says that Path is in a copy that is thrown away afterwards, and so may be changed.
	IsTemporary bool
	// Origin is the same for two backups only if a file with the same inode and times in both has the same data. It is
	// empty where times prove nothing.
	Origin string
}

// ErrGaveWay ends a backup whose volume is being deleted, reverted or moved.
var ErrGaveWay = volume.ErrPending.Errorf("its backup has given way to another request: try again")

var errBusy = volume.ErrPrecondition.Errorf("it changed while it was being read, and has no instant snapshot to read instead: pause its workload, back up a snapshot of it, or use the plugin image in a pool or on XFS or btrfs, or quota on btrfs, on a disk with room")

// quickCopyTries is how often the copy of a directory is tried, which fails whenever its workload writes meanwhile.
const quickCopyTries = 5

// A volume in use without instant snapshots is looked at again after the first time, for the second, so that a long
// backup which is already in vain ends early.
const busyProbeAfter, busyProbeTime = 5 * time.Second, 2 * time.Second

type reader func(context.Context, Still) error

// Read runs read on a volume or a snapshot of this node. It succeeds only if read has seen one instant, which it may
// find out only afterwards. It may then run read again, on a copy. It ends with its caller, who has only one under way for a volume.
func (b *Backups) Read(caller context.Context, from volume.Source, read reader) error {
	return b.forCaller(caller, func(ctx context.Context) error {
		if from.Snapshot != "" {
			return transfer.Explain(b.readSnapshot(ctx, from.Snapshot, read))
		}
		return transfer.Explain(b.readVolume(ctx, from.Volume, read))
	})
}

// forCaller runs work that ends with its caller, and returns only once the work has removed its temporary snapshot.
func (b *Backups) forCaller(caller context.Context, work func(context.Context) error) error {
	noLock := func(context.Context) (func(), error) { return func() {}, nil }
	return b.work.do(context.Background(), noLock, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(caller, cancel)()
		return work(ctx)
	})
}

func (b *Backups) readSnapshot(ctx context.Context, id string, read reader) error {
	src, err := b.exports.sources.pinSnapshot(ctx, id)
	if err != nil {
		return err
	}
	defer src.Close()
	rec := b.snapshots.ByID(src.Storage.ID).Record()
	still := Still{At: time.Unix(0, rec.Created), Record: state.Volume{
		Meta: state.Meta{Format: state.Format(), BornOn: cmp.Or(rec.VolumeBornOn, rec.BornOn)}, ID: rec.VolumeID, Name: rec.Name, Phase: state.Ready,
		Created: rec.Created, Namespace: volume.DefaultNamespace, Plugin: rec.Plugin, Block: src.Storage.Raw(), Filesystem: rec.Filesystem, Bytes: rec.Bytes, Owner: rec.Owner,
	}}
	if of := b.volumeRecord(rec.VolumeID); of != nil {
		still.Record = *of
	}
	return b.visit(ctx, src, still, read)
}

func (b *Backups) readVolume(ctx context.Context, id string, read reader) error {
	v, err := b.volumes.Find(id)
	if err != nil {
		return err
	}
	pinned, end := beginBackground(ctx, &v.backingUp)
	src, err := b.exports.sources.pinVolume(pinned, id)
	release := sync.OnceFunc(func() {
		src.Close()
		end()
	})
	defer release()
	if err != nil {
		return err
	}
	still, isCopied := Still{Record: *v.Record(), At: time.Now()}, false
	if !still.Record.InMemory { // tmpfs does not stamp a file that is written through a mapping.
		still.Origin = originOf(src.Storage.Path)
	}
	readCopy := func(copied *transfer.Source) error {
		isCopied, still.IsTemporary = true, true
		release()
		// For as long as the snapshot is there, each block that the workload overwrites takes more room.
		return b.disks.Named(copied.Disk).ReserveFloor().Enforce(ctx, func(ctx context.Context) error { return b.visit(ctx, copied, still, read) })
	}
	if d := b.disks.Named(src.Disk); d != nil && b.checkInstant(&still.Record, still.Record.Kind, d) == nil {
		if !src.Content.Image {
			// Nothing freezes a subvolume. This outwaits the writes that are held up by its disk.
			if err := durable.SyncFilesystem(src.Storage.Path); err != nil {
				return err
			}
		}
		if err = b.exports.withTemporarySnapshot(pinned, src, readCopy); isCopied {
			return err
		}
	}
	if err == nil || errors.Is(err, errors.ErrUnsupported) || errors.Is(err, volume.ErrNoRoom) {
		err = b.readInPlace(pinned, v, src, still, read)
	}
	if errors.Is(err, errBusy) {
		if !src.Content.Image {
			still.Origin = "" // A copied tree has inodes and times of its own.
		}
		for try := 1; try <= quickCopyTries; try++ {
			still.At = time.Now()
			c := &capture{Snapshots: b.exports.snapshotOps, source: src}
			if err = c.run(pinned, "", state.Driver, func() error { return readCopy(snapshotSource(c.disk, &c.rec)) }); isCopied {
				return err
			}
			if !errors.Is(err, tree.ErrChanged) {
				break
			}
		}
		b.busy.Delete(still.Record.ID) // The next backup may find it at rest.
		if errors.Is(err, tree.ErrChanged) {
			err = errBusy
		} else {
			err = fmt.Errorf("%w; a copy to read instead has failed: %s", errBusy, err.Error())
		}
	}
	if err != nil && pinned.Err() != nil && ctx.Err() == nil {
		return ErrGaveWay
	}
	return err
}

// readInPlace reads a volume's own storage, which takes no room. It returns errBusy if that changes, or is likely to.
func (b *Backups) readInPlace(ctx context.Context, v *liveVolume, src *transfer.Source, still Still, read reader) error {
	if _, wasBusy := b.busy.Load(still.Record.ID); wasBusy && b.copier.IsInUse(src) {
		return errBusy
	}
	b.busy.Delete(still.Record.ID)
	if src.Storage.Filesystem != "" {
		v.touch() // To mount a filesystem writes to it.
	}
	err := b.visit(ctx, src, still, func(ctx context.Context, still Still) error { return b.readWatched(ctx, src, still, read) })
	if errors.Is(err, errBusy) {
		b.busy.Store(still.Record.ID, true)
	}
	return err
}

// originOf identifies a volume's storage. A revert or a promotion replaces that with a snapshot, in which a file can have
// the times of a write without its data. Of these values, only the handle tells a btrfs subvolume from its snapshots.
func originOf(path string) string {
	var st unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO|unix.STATX_BTIME, &st) != nil {
		return ""
	}
	origin := fmt.Sprintf("%x-%x-%x", st.Ino, st.Btime.Sec, st.Btime.Nsec)
	if handle, _, err := unix.NameToHandleAt(unix.AT_FDCWD, path, 0); err == nil {
		origin += fmt.Sprintf("-%x", handle.Bytes())
	}
	return origin
}

// visit completes the description of a source, and mounts its files.
func (b *Backups) visit(ctx context.Context, src *transfer.Source, still Still, read reader) error {
	c := src.Content
	still.Content = volume.Content{Plugin: c.Plugin, Bytes: c.Bytes, LeastBytes: c.LeastBytes, Owner: c.Owner}
	if still.Content.Image = src.Storage.Raw(); still.Content.Image {
		still.Path = src.Storage.Path
		still.Content.DataBytes, _ = src.Measure(ctx) // It is only an estimate for a trial restore.
		return read(ctx, still)
	}
	still.Content.ChargedBytes = b.charge(src, false)
	readFiles := func(root string) error {
		still.Content.AnyKind, still.Path = true, root
		return read(ctx, still)
	}
	if s := b.snapshots.ByID(src.Storage.ID); s != nil && s.Record().Maker != state.Driver && src.Storage.Filesystem != "" {
		return b.exports.visitSnapshot(ctx, src, readFiles)
	}
	return b.attacher.Visit(ctx, src.Storage, readFiles)
}

// readWatched reads a volume's own storage, and fails if that has changed meanwhile.
func (b *Backups) readWatched(ctx context.Context, src *transfer.Source, still Still, read reader) error {
	if still.Content.Image {
		if err := b.copier.Flush(ctx, src); err != nil {
			return err
		}
	}
	verify, err := tree.Watch(ctx, still.Path)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var probing sync.WaitGroup
	defer probing.Wait()
	defer cancel(nil)
	if b.copier.IsInUse(src) {
		probing.Go(func() {
			if isBusy(ctx, still.Path) {
				cancel(tree.ErrChanged)
			}
		})
	}
	err = read(ctx, still)
	if changed := verify(ctx); errors.Is(changed, tree.ErrChanged) || errors.Is(context.Cause(ctx), tree.ErrChanged) {
		return errBusy
	} else if err == nil {
		return changed
	}
	return err
}

func isBusy(ctx context.Context, path string) bool {
	wait := func(d time.Duration) bool {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
		return ctx.Err() == nil
	}
	if !wait(busyProbeAfter) {
		return false
	}
	verify, err := tree.Watch(ctx, path)
	if err != nil {
		return false
	}
	wait(busyProbeTime)
	return errors.Is(verify(ctx), tree.ErrChanged)
}
