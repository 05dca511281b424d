# An agent on every client, and the controller that routes to them. docs/nomad.md has the steps.

variable "image" {
  description = "The image built from the Dockerfile."
  type        = string
}

variable "pool" {
  description = "The pool, as for --pool. A directory must lie under state_dir or disks_dir."
  type        = string
  default     = "default=dir:/var/lib/berth/pools/default"
}

variable "stores" {
  description = "The stores for backups, each as for --store. A share must be mounted under disks_dir."
  type        = list(string)
  default     = []
}

variable "store_secrets" {
  description = "Which of credentials, passphrase and ca the Variable nomad/jobs/berth/node/berth has for them."
  type        = list(string)
  default     = ["credentials", "passphrase"]
}

variable "state_dir" {
  type    = string
  default = "/var/lib/berth"
}

variable "node_tls_dir" {
  description = "Where each client has its own certificate, under state_dir. When empty, all share that of the Variable."
  type        = string
  default     = ""
}

variable "disks_dir" {
  description = "Where the clients' disks are mounted."
  type        = string
  default     = "/mnt"
}

variable "peers" {
  description = "Every agent, as HOST:PORT,HOST:PORT. When empty, the agents that Nomad lists as running."
  type        = string
  default     = ""
}

variable "node_memory" {
  description = "In MiB. mkfs and e2fsck run in the agent's task too."
  type        = number
  default     = 512
}

variable "controller_memory" {
  description = "In MiB. Raise it to 256 for 100,000 volumes."
  type        = number
  default     = 128
}

locals {
  running   = "{{ range $i, $s := nomadService \"berth-node\" }}{{ if $i }},{{ end }}{{ $s.Address }}:{{ $s.Port }}{{ end }}"
  tls_files = { "ca.crt" = "ca", "tls.crt" = "certificate", "tls.key" = "key" }

  is_shared    = var.node_tls_dir == ""
  node_tls_dir = local.is_shared ? "$${NOMAD_SECRETS_DIR}" : var.node_tls_dir

  store_secrets = [for name in var.store_secrets : name if length(var.stores) > 0]
  passphrase    = contains(var.store_secrets, "passphrase") ? ",passphraseFile=$${NOMAD_SECRETS_DIR}/store-passphrase" : ""
  aws_variables = { credentials = "AWS_SHARED_CREDENTIALS_FILE", ca = "AWS_CA_BUNDLE" }
}

job "berth" {
  type = "system"

  group "node" {
    network {
      port "agent" {
        static = 7443
      }
    }

    service {
      name     = "berth-node"
      provider = "nomad"
      port     = "agent"
    }

    task "berth" {
      driver       = "docker"
      kill_timeout = "30s"

      config {
        image        = var.image
        privileged   = true
        network_mode = "host"
        args = concat([
          "node",
          "--node-id=${node.unique.name}",
          "--listen=${NOMAD_ADDR_agent}",
          "--tls-dir=${local.node_tls_dir}",
          "--state-dir=${var.state_dir}",
          "--pool=${var.pool}",
        ], [for store in var.stores : "--store=${store}${local.passphrase}"])
        volumes = [
          "/dev:/dev",
          "/run/lock/lvm:/run/lock/lvm",
          "/lib/modules:/lib/modules:ro",
          "/sys/fs/cgroup:/sys/fs/cgroup",
          "${var.state_dir}:${var.state_dir}:rslave",
          "${var.disks_dir}:${var.disks_dir}:rslave",
        ]
      }

      csi_plugin {
        id   = "berth"
        type = "node"
      }

      dynamic "template" {
        for_each = { for file, key in local.tls_files : file => key if local.is_shared }
        content {
          data        = "{{ with nomadVar \"nomad/jobs/berth/node\" }}{{ .${template.value} }}{{ end }}"
          destination = "secrets/${template.key}"
          change_mode = "noop"
        }
      }

      env = { for name, variable in local.aws_variables : variable => "$${NOMAD_SECRETS_DIR}/store-${name}" if contains(local.store_secrets, name) }

      dynamic "template" {
        for_each = local.store_secrets
        content {
          data                 = "{{ with nomadVar \"nomad/jobs/berth/node/berth\" }}{{ .${template.value} }}{{ end }}"
          destination          = "secrets/store-${template.value}"
          change_mode          = "noop"
          error_on_missing_key = true
        }
      }

      resources {
        cpu    = 100
        memory = var.node_memory
      }
    }
  }

  # One on each client. They share no state, and Nomad may pick any.
  group "controller" {
    task "berth" {
      driver = "docker"

      config {
        image        = var.image
        network_mode = "host"
        cap_drop     = ["all"]
        args         = concat(["controller", "--tls-dir=${NOMAD_SECRETS_DIR}"], [for flag in ["--refuse-shared-certificate"] : flag if !local.is_shared])
      }

      csi_plugin {
        id   = "berth"
        type = "controller"
      }

      # The controller restarts when the set of agents changes.
      template {
        data        = "BERTH_PEERS=${var.peers == "" ? local.running : var.peers}"
        destination = "local/peers.env"
        env         = true
      }

      restart {
        attempts = 20
        delay    = "3s"
        interval = "2m"
        mode     = "delay"
      }

      dynamic "template" {
        for_each = local.tls_files
        content {
          data        = "{{ with nomadVar \"nomad/jobs/berth/controller\" }}{{ .${template.value} }}{{ end }}"
          destination = "secrets/${template.key}"
          change_mode = "noop"
        }
      }

      resources {
        cpu    = 50
        memory = var.controller_memory
      }
    }
  }
}
