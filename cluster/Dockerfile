# For rayjob.yaml. From the root of a clone: docker build -f cluster/Dockerfile -t IMAGE .
FROM rayproject/ray:2.61.0-py311-gpu
COPY pyproject.toml README.md /home/ray/source/
COPY raydata_feed /home/ray/source/raydata_feed
COPY cluster/job.py /home/ray/job.py
RUN pip install --no-cache-dir /home/ray/source
