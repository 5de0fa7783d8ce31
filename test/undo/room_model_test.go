package undo

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

var (
	roomSeed  = flag.Uint64("room-seed", 1, "the first seed of the model of room")
	roomSeeds = flag.Int("room-seeds", 1, "how many seeds the model of room runs")
)

const modelPage = 4096

// content gives, for each page of a volume, the number of the write that it holds, or 0.
type content []uint32

// modelVolume is a volume that is mounted, unless it is deleted.
type modelVolume struct {
	rig.Volume
	content content
	thick   bool
}

type modelSnapshot struct {
	id      string
	of      *modelVolume
	content content
}

// roomModel makes random requests of a driver with a small disk, and knows what that must then hold.
type roomModel struct {
	t      *testing.T
	random *rand.Rand
	d      *rig.Driver
	spec   rig.Spec

	volumes, deleted []*modelVolume
	snapshots        []modelSnapshot
	serial           uint32
	granted, refused int
}

func TestNoMixOfRequestsFailsAThickWriteOrRemovesAnything(t *testing.T) {
	kinds := []kind{raw, {"raw-on-btrfs", "btrfs", raw.spec}, {"raw-on-ext4", "ext4", raw.spec}, quotaOn("btrfs")}
	each(t, kinds, func(t *testing.T, k kind) {
		for seed := *roomSeed; seed < *roomSeed+uint64(*roomSeeds); seed++ {
			t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
				d := k.start(t, 512*mib, "--keep-deleted", "1h")
				leave(t, d, 220*mib)
				m := &roomModel{t: t, random: rand.New(rand.NewPCG(seed, 0)), d: d, spec: k.spec}
				m.run(90)
			})
		}
	})
}

func (m *roomModel) run(steps int) {
	choices := []func(){
		m.create, m.snapshot, m.snapshot, m.snapshot, m.overwrite, m.overwrite, m.overwrite, m.overwrite,
		m.restore, m.clone, m.revert, m.expand, m.deleteSnapshot, m.deleteVolume, m.restart,
	}
	for range steps {
		for len(m.volumes) == 0 {
			if m.create(); len(m.volumes) == 0 {
				m.makeRoom()
			}
		}
		choices[m.random.IntN(len(choices))]()
		m.checkLists()
	}
	// Now every promise is called in.
	for _, v := range m.volumes {
		m.write(v, 0, 7)
		m.write(v, 0, 1)
		m.checkContent(v)
	}
	m.checkLists()
	for _, s := range m.snapshots {
		if slices.Contains(m.volumes, s.of) {
			m.revertTo(s, true)
		}
	}
	if m.granted == 0 || m.refused == 0 {
		m.t.Errorf("%d requests were granted and %d refused, so the disk's limit was not tried", m.granted, m.refused)
	}
}

// isGranted accepts only a refusal for lack of room.
func (m *roomModel) isGranted(what string, err error) bool {
	m.t.Helper()
	m.t.Logf("%s: %v", what, err)
	if code := status.Code(err); err != nil && code != codes.ResourceExhausted && code != codes.OutOfRange {
		m.t.Fatalf("%s failed: %v", what, err)
	}
	if err != nil {
		m.refused++
		return false
	}
	m.granted++
	return true
}

func (m *roomModel) newName() string {
	m.serial++
	return fmt.Sprint("n", m.serial)
}

func (m *roomModel) anyVolume() *modelVolume { return m.volumes[m.random.IntN(len(m.volumes))] }

func (m *roomModel) create() {
	if v := m.add(m.spec, make(content, (8+m.random.Int64N(40))*mib/modelPage)); v != nil {
		m.write(v, m.random.IntN(len(v.content)/2), 1)
	}
}

func (m *roomModel) add(spec rig.Spec, holds content) *modelVolume {
	spec.Name, spec.Bytes, spec.Params = m.newName(), m.sizeFor(holds), maps.Clone(spec.Params)
	thick := !spec.Block || m.random.IntN(4) > 0
	if !thick {
		spec.Params = rig.Params{"plugin": "image", "thin": "true"}
	}
	made, err := m.d.TryCreate(spec)
	if !m.isGranted(fmt.Sprintf("create %s of %d MiB from %q, thick=%t", spec.Name, spec.Bytes/mib, spec.FromSnapshot+spec.FromVolume, thick), err) {
		return nil
	}
	v := &modelVolume{made, slices.Clone(holds), thick}
	v.Mount()
	m.volumes = append(m.volumes, v)
	m.checkContent(v)
	return v
}

// sizeFor leaves a quota the room in which btrfs keeps the old content of a file until it has been rewritten.
func (m *roomModel) sizeFor(holds content) int64 {
	if m.spec.Block {
		return int64(len(holds)) * modelPage
	}
	return int64(len(holds))*modelPage*2 + 4*mib
}

func (m *roomModel) restore() {
	if len(m.snapshots) > 0 {
		s, spec := m.snapshots[m.random.IntN(len(m.snapshots))], m.spec
		spec.FromSnapshot = s.id
		m.add(spec, s.content)
	}
}

func (m *roomModel) clone() {
	v, spec := m.anyVolume(), m.spec
	spec.FromVolume = v.ID
	m.add(spec, v.content)
}

func (m *roomModel) snapshot() {
	v := m.anyVolume()
	if id, err := v.Snapshot(m.newName(), nil); m.isGranted("snapshot "+v.Name, err) {
		m.snapshots = append(m.snapshots, modelSnapshot{id, v, slices.Clone(v.content)})
	}
}

func (m *roomModel) expand() {
	v := m.anyVolume()
	grown := slices.Concat(v.content, make(content, 8*mib/modelPage))
	if _, err := v.Expand(m.sizeFor(grown)); m.isGranted("expand "+v.Name, err) {
		rig.Check(m.t, v.NodeExpand(m.sizeFor(grown)))
		v.content = grown
	}
}

func (m *roomModel) revert() {
	if len(m.snapshots) > 0 {
		if s := m.snapshots[m.random.IntN(len(m.snapshots))]; slices.Contains(m.volumes, s.of) {
			m.revertTo(s, false)
		}
	}
}

// revertTo always succeeds, if need be by discarding what the volume holds.
func (m *roomModel) revertTo(s modelSnapshot, discard bool) {
	v := s.of
	v.Unmount()
	if !discard {
		id, err := v.Revert(s.id)
		if discard = !m.isGranted("revert "+v.Name, err); !discard {
			m.snapshots = append(m.snapshots, modelSnapshot{id, v, v.content})
		}
	}
	if discard {
		rig.Check(m.t, v.RevertDiscarding(s.id))
	}
	v.content = slices.Concat(s.content, make(content, len(v.content)-len(s.content)))
	v.Mount()
	m.checkContent(v)
}

func (m *roomModel) deleteSnapshot() {
	if len(m.snapshots) > 0 {
		i := m.random.IntN(len(m.snapshots))
		rig.Check(m.t, m.d.DeleteSnapshot(m.snapshots[i].id))
		m.snapshots = slices.Delete(m.snapshots, i, i+1)
	}
}

func (m *roomModel) deleteVolume() {
	if len(m.deleted) > 0 && m.random.IntN(2) == 0 {
		m.makeRoom()
		return
	}
	i := m.random.IntN(len(m.volumes))
	v := m.volumes[i]
	v.Unmount()
	rig.Check(m.t, v.Delete())
	m.volumes, m.deleted = slices.Delete(m.volumes, i, i+1), append(m.deleted, v)
}

func (m *roomModel) makeRoom() {
	if len(m.deleted) == 0 {
		m.deleteSnapshot()
		return
	}
	rig.Check(m.t, m.deleted[0].Purge())
	m.deleted = m.deleted[1:]
}

func (m *roomModel) restart() {
	m.d.Kill()
	m.d.Start()
}

func (m *roomModel) overwrite() {
	v := m.anyVolume()
	m.write(v, m.random.IntN(len(v.content)/2), []int{1, 1, 29}[m.random.IntN(3)])
}

// write gives new content to the pages from first on, at some stride. A thin volume is written only where the disk
// has the room, since it takes that risk.
func (m *roomModel) write(v *modelVolume, first, stride int) {
	m.t.Helper()
	room, err := filesystem.MeasureRoom(m.d.DataDir)
	if rig.Check(m.t, err); !v.thick && room.Free < v.Size()+8*mib {
		return
	}
	m.serial++
	for i := first; i < len(v.content); i += stride {
		v.content[i] = m.serial
	}
	// A quota counts all of an extent of which a file still has any part, so its file is written anew.
	flags := os.O_WRONLY
	if !v.Block {
		flags |= os.O_CREATE | os.O_TRUNC
	}
	file, err := os.OpenFile(dataPath(v.Volume), flags, 0o600)
	rig.Check(m.t, err)
	for i, write := range v.content {
		if err == nil && (write == m.serial || !v.Block) {
			_, err = file.WriteAt(pageOf(write), int64(i)*modelPage)
		}
	}
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		m.t.Fatalf("a write to %s failed, with %d MiB free before it: %v", v.Name, room.Free/mib, err)
	}
}

func pageOf(write uint32) []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint32(nil, write), modelPage/4)
}

func (m *roomModel) checkContent(v *modelVolume) {
	m.t.Helper()
	data, err := os.ReadFile(dataPath(v.Volume))
	if !errors.Is(err, os.ErrNotExist) {
		rig.Check(m.t, err)
	}
	data = append(data, make([]byte, max(len(v.content)*modelPage-len(data), 0))...)
	for i, write := range v.content {
		if got := binary.BigEndian.Uint32(data[i*modelPage:]); got != write {
			m.t.Fatalf("page %d of %s holds write %d, want %d", i, v.Name, got, write)
		}
	}
}

func (m *roomModel) checkLists() {
	m.t.Helper()
	var deleted, snapshots, listed []string
	for _, v := range m.deleted {
		deleted = append(deleted, v.Name)
	}
	wantEqual(m.t, "deleted volumes", m.d.Deleted(), slices.Sorted(slices.Values(deleted))...)
	for _, s := range m.snapshots {
		snapshots = append(snapshots, s.id)
	}
	resp, err := m.d.Controller.ListSnapshots(m.d.Context(), &csi.ListSnapshotsRequest{})
	rig.Check(m.t, err)
	for _, entry := range resp.GetEntries() {
		listed = append(listed, entry.GetSnapshot().GetSnapshotId())
	}
	wantEqual(m.t, "snapshots", slices.Sorted(slices.Values(listed)), slices.Sorted(slices.Values(snapshots))...)
}
