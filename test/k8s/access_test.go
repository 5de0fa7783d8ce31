//go:build e2e

package k8s

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func rawBlock(t *testing.T, c *cluster) {
	const read = "head -c 1048576 /dev/data | sha256sum"
	s := c.space(t, "block")
	s.start(claim{Name: "raw", Class: "hostpath-block", Block: true}, pod{Name: "raw", Block: true, Node: "n2"})
	s.expect("raw", "blockdev --getsize64 /dev/data", fmt.Sprint(64*mib))
	sum := s.sh("raw", "dd if=/dev/urandom of=/dev/data bs=1M count=1 conv=fsync; "+read)

	s.resize("raw", "96Mi")
	s.awaitSize("raw", "96Mi")
	s.expect("raw", "blockdev --getsize64 /dev/data", fmt.Sprint(96*mib))

	s.kubectl("delete", "pod/raw")
	s.start(pod{Name: "again", Claim: "raw", Block: true})
	s.expect("again", read, sum)
}

func readWriteOncePod(t *testing.T, c *cluster) {
	s := c.space(t, "one-pod")
	s.start(claim{Name: "first", Class: "hostpath-ext4", Access: "ReadWriteOncePod"}, pod{Name: "first"})
	sum := s.sh("first", fill)
	s.create(pod{Name: "second", Claim: "first"})
	s.awaitEvent("Pod", "second", "ReadWriteOncePod")
	s.kubectl("delete", "pod/first")
	s.awaitReady("second")
	s.expect("second", checksum, sum)
}

func partialMounts(t *testing.T, c *cluster) {
	s := c.space(t, "partial")
	s.start(claim{Name: "whole", Class: "hostpath-dir"}, pod{Name: "whole", Node: "n2"})
	s.start(pod{Name: "reader", Claim: "whole", ReadOnly: true}, pod{Name: "part", Claim: "whole", SubPath: "inner"})
	s.sh("part", "echo below >/data/note")
	s.expect("whole", "echo above >/data/note; cat /data/inner/note", "below")
	s.expect("reader", "cat /data/note", "above")
	s.expectFailure("reader", "touch /data/new", "Read-only file system")

	// The runtime makes the container's mount read-only by itself, so look at the driver's too.
	uid := s.kubectl("get", "pod/reader", "--output=jsonpath={.metadata.uid}")
	target := "/var/lib/kubelet/pods/" + uid + "/volumes/kubernetes.io~csi/*/mount"
	if options := c.nodes[1].sh(t, "findmnt --noheadings --output VFS-OPTIONS "+target+" | cut -d, -f1"); options != "ro" {
		t.Errorf("on the node, the reader's mount is %q", options)
	}
}

func ephemeral(t *testing.T, c *cluster) {
	s := c.space(t, "ephemeral")
	s.start(pod{Name: "job", Ephemeral: &claim{Class: "hostpath-ext4"}})
	s.sh("job", fill)
	if size := s.mebibytes("job"); size > 64 {
		t.Errorf("a volume of 64 MiB has %d", size)
	}
	volume := s.kubectl("get", "pvc/job-data", "--output=jsonpath={.spec.volumeName}")
	s.kubectl("delete", "pod/job")
	s.kubectl("wait", "--for=delete", "pv/"+volume, timeoutFlag)
}

func nonRoot(t *testing.T, c *cluster) {
	s := c.space(t, "non-root")
	var objects []object
	groups := map[string]string{}
	for _, class := range []string{"hostpath-dir", "hostpath-ext4"} {
		plain, grouped := class+"-plain", class+"-grouped"
		groups[plain], groups[grouped] = "1000", "2000"
		objects = append(objects,
			claim{Name: plain, Class: class}, pod{Name: plain, User: 1000},
			claim{Name: grouped, Class: class}, pod{Name: grouped, User: 1000, FSGroup: 2000})
	}
	s.start(objects...)
	for name, group := range groups {
		s.expect(name, "touch /data/mine; stat -c %u:%g /data/mine", "1000:"+group)
	}
}

func executablePlugin(t *testing.T, c *cluster) {
	s := c.space(t, "team-a")
	s.start(claim{Name: "made", Class: "labelled"}, pod{Name: "made", User: 1000})
	s.expect("made", "touch /data/mine; cat /data/NAMESPACE", "team-a")
}

func pluginMounts(t *testing.T, c *cluster) {
	s := c.space(t, "plugin-mounts")
	for _, plugin := range []string{"loopfs", "tmpfs"} {
		s.start(class{Name: plugin, Parameters: "plugin: " + plugin}, claim{Name: plugin, Class: plugin}, pod{Name: plugin, Node: "n1"})
		s.sh(plugin, fill)
		volume := s.kubectl("get", "pvc/"+plugin, "--output=jsonpath={.spec.volumeName}")
		uuid, _, _ := strings.Cut(kubectl(t, "get", "pv/"+volume, "--output=jsonpath={.spec.csi.volumeHandle}"), "@")
		traces := func() []string {
			all := slices.Concat(c.nodes[0].stored(t), c.nodes[0].mounts(t, "/"), strings.Fields(run(t, "losetup", "--list", "--output=BACK-FILE")))
			return slices.DeleteFunc(all, func(path string) bool { return !strings.Contains(path, uuid) && !strings.Contains(path, volume) })
		}
		if len(traces()) == 0 {
			t.Fatalf("the test does not see the %s volume", plugin)
		}
		s.kubectl("delete", "pod/"+plugin, "pvc/"+plugin)
		s.kubectl("wait", "--for=delete", "pv/"+volume, timeoutFlag)
		eventually(t, func() error { return none("the "+plugin+" volume has left", traces()) })
	}
}
