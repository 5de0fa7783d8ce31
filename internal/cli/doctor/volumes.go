package doctor

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/linux/loop"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// title names a volume, with its claim if it has one.
func title(v *adminpb.Volume) string {
	if v.GetClaim() == "" {
		return v.GetName()
	}
	return v.GetName() + " (" + v.GetClaim() + ")"
}

func (r *Report) volumes(volumes []*adminpb.Volume) {
	unhealthy := slices.DeleteFunc(slices.Clone(volumes), func(v *adminpb.Volume) bool { return len(v.GetProblems()) == 0 })
	if len(unhealthy) == 0 {
		r.addf(OK, "volumes", "none has a problem")
	}
	for _, volume := range unhealthy[:min(len(unhealthy), mostListed)] {
		for _, problem := range volume.GetProblems() {
			r.addf(Fail, "volumes", "%s: %s: %s", title(volume), problem.GetReason(), problem.GetMessage())
		}
	}
	if more := len(unhealthy) - mostListed; more > 0 {
		r.addf(Fail, "volumes", "%d more have problems: see `hostpath-csi volume list`", more)
	}
}

// sharedNames reports the names that several nodes hold. A static volume has its name on each node by design.
func (r *Report) sharedNames(volumes []*adminpb.Volume) {
	ids := map[string][]string{}
	for _, v := range volumes {
		if local, _, _ := ident.Split(v.GetId()); ident.IsUUID(local) {
			ids[v.GetName()] = append(ids[v.GetName()], v.GetId())
		}
	}
	maps.DeleteFunc(ids, func(_ string, holders []string) bool { return len(holders) == 1 })
	names := slices.Sorted(maps.Keys(ids))
	for _, name := range names[:min(len(names), mostListed)] {
		r.addf(Note, "names", "%q is the name of %s\nsee which of them the orchestrator uses, and look into the other before you delete it by its ID",
			name, strings.Join(ids[name], " and "))
	}
	if more := len(names) - mostListed; more > 0 {
		r.addf(Note, "names", "%d more are on several nodes: see `hostpath-csi volume list`", more)
	}
}

// directIO reports the mounted images whose loop devices go through the page cache.
func (r *Report) directIO(volumes []*adminpb.Volume) {
	var cached []string
	for _, v := range volumes {
		if len(v.GetMounts()) == 0 || len(v.GetProblems()) > 0 {
			continue
		}
		if kind, _ := volume.KindAt(v.GetPath()); kind != state.Image {
			continue
		}
		if isCached(v.GetPath()) {
			cached = append(cached, title(v))
		}
	}
	r.noteEach("direct I/O", cached, "has none, so its data is cached twice: its disk takes no direct I/O in sectors of the volume's size\n"+
		"the data is safe; for a filesystem, a new volume gets sectors that suit its disk, so export this one and import it again", "volumes have none")
}

// noteEach says one thing of each of the first few names, and another of the number of the rest.
func (r *Report) noteEach(check string, names []string, ofEach, ofRest string) {
	for _, name := range names[:min(len(names), mostListed)] {
		r.addf(Note, check, "%s %s", name, ofEach)
	}
	if more := len(names) - mostListed; more > 0 {
		r.addf(Note, check, "%d more %s", more, ofRest)
	}
}

// copiesOnWrite reports the thick images whose overwrites take new room on btrfs.
func (r *Report) copiesOnWrite(volumes []*adminpb.Volume) {
	var copied []string
	for _, v := range volumes {
		isThin, _ := strconv.ParseBool(v.GetParameters()["thin"]) // Without the parameter, an image is thick.
		if v.GetPlugin() == volume.DefaultImagePlugin && !isThin && !mayHang(v) && filesystem.IsCopiedOnWrite(v.GetPath()) {
			copied = append(copied, title(v))
		}
	}
	r.noteEach("btrfs", copied, "is a thick image that takes new room for each overwrite, so it can outgrow its size, and its writes can fail on a full disk\n"+
		"replace it with a clone of it, which is written in place, or move it to another node", "images take new room for each overwrite")
}

// mayHang reports whether a look at a volume's storage might not return.
func mayHang(v *adminpb.Volume) bool {
	return slices.ContainsFunc(v.GetProblems(), func(p *wire.Problem) bool { return p.GetUnusable() || p.GetReason() == string(volume.DiskHung) })
}

// isCached reports whether a loop device on a file goes through the page cache.
func isCached(file string) (cached bool) {
	devices, _ := loop.Find(file) // A file that cannot be looked at has a problem of its own.
	for _, device := range devices {
		cached = cached || !device.Direct()
		_ = device.Close()
	}
	return cached
}
