package volumes

import (
	"cmp"
	"context"
	"path/filepath"
	"sync/atomic"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/engine/live"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/durable"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/fspath"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/support/fault"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A conversion records its intent only when its image is whole and durable, and then exchanges that with the directory
// in one step. So after a crash the volume's path tells which of the two is the volume, and the record follows that.
// Whatever then lies in the stage is not the volume. The caller of each function here holds the volume's lock.

// conversionStage is laid out like a revert's stage.
func conversionStage(d *disk.Disk, id string) string { return d.VolumePath(id) + ".convert/" + id }

type conversionState struct{ isRunning atomic.Bool }

// isConverting is true while a conversion uses the volume's stage.
func isConverting(v *live.Volume) *atomic.Bool { return &live.Attached[conversionState](v).isRunning }

// converted returns the record that a directory has once it is the image of an intent.
func converted(rec state.Volume, to state.Intent) state.Volume {
	rec.ConvertedFrom, rec.Plugin, rec.Kind, rec.Intent = rec.Plugin, volume.DefaultImagePlugin, state.Image, state.Intent{}
	rec.Filesystem, rec.SectorBytes, rec.Enforced, rec.ExcessBytes, rec.ChargedBytes = to.Filesystem, to.SectorBytes, true, 0, 0
	rec.Asked, rec.Bytes, rec.Answered, rec.FilesystemBytes = to.Size, to.Size.Min, to.Size.Min, to.Size.Min
	rec.Amend()
	return rec
}

// switchToImage makes the finished image in the stage the volume.
func (s *Sources) switchToImage(v *live.Volume, intent state.Intent) error {
	rec := *v.Record()
	d := s.storage.disks.Named(rec.Disk)
	stage := conversionStage(d, rec.ID)
	if err := durable.Sync(stage); err != nil {
		return err
	}
	if err := syncStage(d, stage); err != nil {
		return err
	}
	// Moments are left of a volume that has had other homes, and no image can build on those of a directory.
	if rec.Replica != nil {
		if err := s.snapshotOps.Moments().RemoveAll(&rec); err != nil {
			return err
		}
	}
	if rec.Intent = intent; s.diskMoves.remover.KeepsDeleted() {
		rec.Intent.Replaced = uuid.NewString()
	}
	if err := v.Save("convert.intent", rec); err != nil {
		return err
	}
	err := exchangeStage(stage, d.VolumePath(rec.ID))
	fault.Point("convert.exchanged")
	return cmp.Or(s.recordConversion(v), err)
}

// recordConversion ends the intent of a conversion, if there is one, by what is at the volume's path.
func (s *Sources) recordConversion(v *live.Volume) error {
	rec := *v.Record()
	if rec.Intent.Kind != state.Convert || rec.Phase != state.Ready {
		return nil
	}
	d, err := s.storage.disks.Usable(rec.Disk)
	if err != nil {
		return err
	}
	switch kind, err := volume.KindAt(d.VolumePath(rec.ID)); {
	case err != nil:
		return cmp.Or(volume.AsError(s.storage.backings.Missing(&rec)), err)
	case kind == state.Directory:
		rec.Intent = state.Intent{}
		return v.Save("convert.undo", rec)
	}
	stage := conversionStage(d, rec.ID)
	if !fspath.IsAbsent(filepath.Dir(stage)) {
		if err := syncStage(d, stage); err != nil {
			return err
		}
	}
	if rec.Intent.Replaced != "" {
		if err := s.diskMoves.keepOldCopy(rec, d, stage); err != nil {
			return err
		}
	}
	if err := v.Save("convert.record", converted(rec, rec.Intent)); err != nil {
		return err
	}
	v.NoteReplaced()
	s.volumes.Announce(v, live.NewSettings)
	return nil
}

// removeConversionStage removes the old directory or the unfinished image that a conversion has left, if any. While
// the volume's own data is missing, that may be all there is of it, and stays until the volume is deleted.
func (st *Storage) removeConversionStage(ctx context.Context, v *live.Volume) error {
	rec := *v.Record()
	d := st.disks.Named(rec.Disk)
	if !rec.Managed || d == nil {
		return nil
	}
	stage := conversionStage(d, rec.ID)
	if fspath.IsAbsent(filepath.Dir(stage)) || isConverting(v).Load() || rec.Phase == state.Ready && st.backings.Missing(&rec) != nil {
		return nil
	}
	if err := v.RewriteIfUncertain(); err != nil {
		return err
	}
	if kind, _ := volume.KindAt(stage); kind == state.Directory {
		rec.Plugin = cmp.Or(rec.ConvertedFrom, rec.Plugin)
	} else {
		rec.Plugin = volume.DefaultImagePlugin
	}
	return st.deleteStage(ctx, v, &rec, state.Convert, stage)
}
