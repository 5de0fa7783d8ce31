package propagation

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

var nomadFixes = fixes{
	mount: `add a mount block of type "bind" for it to the task's config`,
	share: `set bind_options { propagation = "rshared" } in its mount block`,
}

var errExecDriver = errors.New("this task runs under Nomad's exec driver, whose mounts never reach the host, " +
	"so workloads would write outside their volumes: use the raw_exec or docker driver")

// nomadTask is a task with a csi_plugin block, as Nomad describes it in the environment.
type nomadTask struct {
	allocID, name, socket string
	isolated              bool
	// clientDir is where the job believes that the client keeps its state. Only the shipped job says.
	clientDir string
}

func currentNomadTask() (nomadTask, bool) {
	task := nomadTask{
		allocID:   os.Getenv("NOMAD_ALLOC_ID"),
		name:      os.Getenv("NOMAD_TASK_NAME"),
		socket:    strings.TrimPrefix(os.Getenv("CSI_ENDPOINT"), "unix://"),
		isolated:  os.Getenv("NOMAD_TASK_DIR") == "/local",
		clientDir: os.Getenv("NOMAD_META_nomad_client_dir"),
	}
	return task, task.allocID != "" && task.socket != ""
}

func (task nomadTask) check(needs Needs) error {
	if !task.isolated {
		return task.checkClientDir()
	}
	root, err := mountHolding("/")
	if err != nil {
		return err
	}
	// Under exec, bidirectional mounts look shared, but each is alone in a new peer group. What gives
	// that driver away is its root, which is the task's directory.
	if strings.HasSuffix(root.Root, "/"+task.allocID+"/"+task.name) {
		return errExecDriver
	}
	return checkContainer(needs, nomadFixes)
}

// checkClientDir covers raw_exec. Nomad builds the paths that it sends from stage_publish_base_dir, and
// looks for the mounts under its own directory: without a container to join the two, they must be one.
func (task nomadTask) checkClientDir() error {
	actual, found := strings.CutSuffix(filepath.Dir(task.socket), "/csi/plugins/"+task.allocID)
	if !found || task.clientDir == "" || sameDir(actual, task.clientDir) {
		return nil
	}
	return fmt.Errorf("the job would have volumes mounted under %q, but this Nomad client looks for them under %q: "+
		"run the job with -var nomad_client_dir=%s", task.clientDir, actual, actual)
}

func sameDir(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
