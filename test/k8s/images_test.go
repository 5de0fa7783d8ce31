//go:build e2e

package k8s

import (
	"archive/tar"
	"bytes"
	"cmp"
	"crypto/sha256"
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// What `make e2e-k8s` builds, and the names that the guide and its examples use.
const (
	sidecarDir    = ".cache/sidecars"
	driverArchive = ".cache/image.tar"
	builtImage    = "localhost/hostpath-csi:e2e"

	busyboxImage = "docker.io/library/busybox:1"
)

var guideImages = []string{"localhost/hostpath-csi:dev", "localhost/hostpath-csi:next"}

// loadImages puts every image on every node, since nothing can be pulled.
func (c *cluster) loadImages(t *testing.T) {
	driver, err := os.ReadFile(cmp.Or(os.Getenv("IMAGE_ARCHIVE"), driverArchive))
	if err != nil {
		t.Fatalf("%v: run this test by `make e2e-k8s`", err)
	}
	archives := append(sidecarImages(t), shellImage(t, busyboxImage, `"Cmd": ["sleep", "1000000"]`), driver)
	c.load(t, archives, map[string][]string{builtImage: guideImages})
}

// load puts images on every node, and gives some of them more names.
func (c *cluster) load(t *testing.T, archives [][]byte, aliases map[string][]string) {
	var loading errgroup.Group
	for _, n := range c.nodes {
		images := func(args ...string) []string {
			return n.command(append([]string{"ctr", "--namespace", "k8s.io", "images"}, args...)...)
		}
		loading.Go(func() error {
			for _, archive := range archives {
				if _, err := try(bytes.NewReader(archive), images("import", "-")...); err != nil {
					return err
				}
			}
			for image, names := range aliases {
				if _, err := try(nil, images(append([]string{"tag", image}, names...)...)...); err != nil {
					return err
				}
			}
			return nil
		})
	}
	rig.Check(t, loading.Wait())
}

// sidecarImages wraps the sidecars that were built here under the names that the chart gives them.
func sidecarImages(t *testing.T) [][]byte {
	rendered := run(t, "helm", "template", "deploy/k8s/chart", "--set", "snapshots.enabled=true")
	var archives [][]byte
	for _, match := range regexp.MustCompile(`image: "(.*/(csi-\w+):(.*))"`).FindAllStringSubmatch(rendered, -1) {
		image, name, version := match[1], match[2], match[3]
		program := filepath.Join(sidecarDir, name)
		info, err := buildinfo.ReadFile(program)
		rig.Check(t, err)
		if info.Main.Version != version {
			t.Fatalf("the chart has %s %s, but tools/go.mod has %s", name, version, info.Main.Version)
		}
		archives = append(archives, imageOf(t, image, programEntries(t, []string{program}, nil), fmt.Sprintf(`"Entrypoint": [%q]`, name)))
	}
	return archives
}

// programEntries returns the files of an image that holds static programs, and links to the first.
func programEntries(t *testing.T, programs, links []string) []tarEntry {
	entries := []tarEntry{{name: "tmp/"}, {name: "etc/passwd", content: []byte("root:x:0:0::/:/bin/sh\n")}, {name: "etc/group", content: []byte("root:x:0:\n")}}
	for _, program := range programs {
		binary, err := os.ReadFile(program)
		rig.Check(t, err)
		entries = append(entries, tarEntry{name: "bin/" + filepath.Base(program), content: binary})
	}
	first := filepath.Base(programs[0])
	for _, link := range links {
		if link != first {
			entries = append(entries, tarEntry{name: path.Join("bin", link), target: "/bin/" + first})
		}
	}
	for _, program := range programs[1:] {
		entries = append(entries, tarEntry{name: filepath.Base(program), target: "/bin/" + filepath.Base(program)})
	}
	return entries
}

// imageOf returns the archive of an image. Of two entries with one name, the later counts.
func imageOf(t *testing.T, image string, entries []tarEntry, config string) []byte {
	layer := archive(t, entries...)
	return archive(t,
		tarEntry{name: "layer.tar", content: layer},
		tarEntry{name: "config.json", content: fmt.Appendf(nil,
			`{"architecture": %q, "os": "linux", "config": {"Env": ["PATH=/bin"], %s}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}}`,
			runtime.GOARCH, config, sha256.Sum256(layer))},
		tarEntry{name: "manifest.json", content: fmt.Appendf(nil,
			`[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, image)})
}

// shellImage returns the archive of an image with busybox, and with more programs that are also in its root.
func shellImage(t *testing.T, image, config string, more ...string) []byte {
	return imageOf(t, image, shellEntries(t, more...), config)
}

func shellEntries(t *testing.T, more ...string) []tarEntry {
	busybox, err := exec.LookPath("busybox")
	rig.Check(t, err)
	return programEntries(t, append([]string{busybox}, more...), strings.Fields(run(t, busybox, "--list")))
}

type tarEntry struct {
	name    string
	content []byte
	target  string // for a symbolic link
}

func archive(t *testing.T, entries ...tarEntry) []byte {
	var out bytes.Buffer
	writer := tar.NewWriter(&out)
	for _, entry := range entries {
		header := &tar.Header{Name: entry.name, Mode: 0o755, Size: int64(len(entry.content))}
		if entry.target != "" {
			header.Typeflag, header.Linkname = tar.TypeSymlink, entry.target
		}
		if strings.HasSuffix(entry.name, "/") {
			header.Mode = 0o1777
		}
		rig.Check(t, writer.WriteHeader(header))
		_, err := writer.Write(entry.content)
		rig.Check(t, err)
	}
	rig.Check(t, writer.Close())
	return out.Bytes()
}
